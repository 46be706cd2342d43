"""An optimizer as pure functions over a tree. It is a client of the engines, which the backend never imports."""
