"""Modules, layers, losses and the autograd primitives under them."""
