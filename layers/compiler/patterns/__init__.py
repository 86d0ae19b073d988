"""One file for each family of patterns. Each has `find(node, search)`, which tries a match that starts at a node."""
