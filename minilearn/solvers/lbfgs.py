"""Import this from `minilearn.solvers`."""

from minilearn.solvers.optimizers import LBFGS as LBFGS
