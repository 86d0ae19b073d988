"""The catalogue's entries, in a file for each family of operators."""
