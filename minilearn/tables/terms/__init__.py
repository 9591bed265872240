"""The terms of a model. Each builds its own columns, prior, grid, constraints and SQL."""
