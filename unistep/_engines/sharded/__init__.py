"""Updates in which each rank keeps the state of only some of the weights' elements."""
