"""Import this from `minilearn.solvers`."""

from minilearn.solvers.optimizers import Newton as Newton
