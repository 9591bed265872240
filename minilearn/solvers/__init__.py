"""A model, a loss and rows, as one function of the parameters."""
