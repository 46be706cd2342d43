"""An optimizer as pure functions over a tree. This is a user of the engines, and the backend itself never imports it."""
