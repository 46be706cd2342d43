"""Small helpers that know no framework: errors, argument checks, trees, random state and signals."""
