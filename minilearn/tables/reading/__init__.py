"""What the cells of a table mean."""
