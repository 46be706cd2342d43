"""Code that several frameworks' backends have in common. None of it imports a framework."""
