"""Turns rules, clips and transforms into expression graphs. It knows no engine and no backend."""
