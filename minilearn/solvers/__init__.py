"""Second-order solvers: `minimize`, the optimizers built on it, and a linear model's posterior.

Other packages import only the names below. docs/internals/solvers.md describes the methods.
"""

# ruff: noqa: F401
from minilearn.solvers.factors import unit_scales
from minilearn.solvers.hessian import hessian_product
from minilearn.solvers.optimizers import LBFGS, Newton
from minilearn.solvers.plan import Plan
from minilearn.solvers.posterior import Posterior
from minilearn.solvers.saturation import VISIBLE_MOVE, largest_move, separating_direction
from minilearn.solvers.solver import Minimum, minimize
from minilearn.solvers.steps import Point
