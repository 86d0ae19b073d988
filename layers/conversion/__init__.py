"""Getting into an existing model: `convert`, `revert` and `explain`."""
