"""Tools for moving a model and its training from one framework to another."""
