"""The optimizer protocol, and a file for each family of optimizers."""
