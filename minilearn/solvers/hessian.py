"""The Hessian of any objective, through Hessian-vector products from autograd."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from minilearn.engine import Array, Batch, InMemory, Penalty, budgets
from minilearn.engine.autodiff import hvp
from minilearn.objective import Objective
from minilearn.solvers.factors import Cholesky, unit_scales
from minilearn.solvers.plan import Plan
from minilearn.solvers.structure import BlockLoss, Centring, input_scales

ROUNDING = float(np.finfo(float).resolution)  # the relative error of a computed value
MAX_ITERATIONS = 250  # of conjugate gradients, each of which is a pass over the rows
FULL_ACCURACY = 1e-8  # of conjugate gradients, where the solution must be exact
SADDLE_STEPS = 0.25 ** np.arange(6)  # the lengths tried from a saddle, in standardised units

Traces = dict[int, Callable[[Array], list[Array]]]  # Hessian-vector products, by block


class Hessian:
    """The Hessian H of an objective at `vector`. Entries that are not `free` count as constants.

    By default, the entries that are off the penalty's kinks and bounds are free. `max_dense`
    replaces the plan's. Subclasses define how H is measured.
    """

    def __init__(
        self,
        objective: Objective,
        vector: Array,
        plan: Plan,
        free: Array | None = None,
        max_dense: int | None = None,
    ) -> None:
        self.objective, self.vector, self.penalty = objective, vector, objective.penalty
        self.free = ~self.penalty.is_at_edge(vector) if free is None else free
        self.plan, self.max_dense = plan, plan.max_dense if max_dense is None else max_dense
        # Conjugate gradients visit the same blocks many times. Keeping autograd's trace of each
        # block halves their work, but takes memory for every layer's output on every row.
        rows = objective.rows
        may_keep = isinstance(rows, InMemory) and rows.shape[0] * rows.widest <= budgets.BLOCK_CELLS
        self.traces: Traces | None = {} if may_keep else None
        self._measure()

    def _measure(self) -> None:
        raise NotImplementedError

    @property
    def is_formed(self) -> bool:
        """Whether H is held as a matrix, so that `precondition` solves exactly."""
        return len(self.vector) <= self.max_dense

    @property
    def is_exact(self) -> bool:
        """Whether `precondition` gives Newton's step, with no need for conjugate gradients."""
        return self.is_formed

    def precondition(self, gradient: Array) -> Array:
        """`H^-1 gradient`, as nearly as it is known without a pass over the rows."""
        raise NotImplementedError

    def solve(self, gradient: Array, accuracy: float = 1e-6) -> Array:
        """`H^-1 gradient`, for a vector or for each column of a matrix.

        If H is not formed, conjugate gradients solve it to that relative accuracy.
        """
        if self.is_formed:
            return self.precondition(gradient)
        solve = partial(conjugate_gradients, self.product, self.precondition, accuracy=accuracy)
        return np.apply_along_axis(lambda column: solve(column)[0], 0, gradient)

    def product(self, directions: Array) -> Array:
        """H times a vector, or times each column of a matrix, in one pass over the rows."""
        columns = directions.reshape(len(directions), -1) * self.free[:, None]
        product = hessian_product(self.objective, self.vector, columns, self.traces)
        return (product * self.free[:, None]).reshape(directions.shape)

    def under(self, penalty: Penalty, free: Array | None = None) -> Self:
        """The same measurement of the loss, with another penalty or other free entries."""
        free = ~penalty.is_at_edge(self.vector) if free is None else free
        if penalty is self.penalty and np.array_equal(free, self.free):
            return self
        other = object.__new__(type(self))
        for name, value in vars(self).items():
            if not hasattr(type(self), name):  # cached properties depend on the penalty
                setattr(other, name, value)
        other.objective = self.objective.with_penalty(penalty)
        other.penalty, other.free = penalty, free
        return other


class GeneralHessian(Hessian):
    """The Hessian of a model that is not linear. It is formed one column at a time, if at all."""

    def _measure(self) -> None:
        layers, size = self.plan.input_layers, len(self.vector)
        self.centring, self.scales = input_scales(self.objective, self.vector, layers)
        self.is_network = any(layer.weight.size + layer.weight.shape[1] < size for layer in layers)
        if self.is_formed:
            if not self.is_network:  # a huge cell moves its column's mean, but not its median
                self.centring = Centring(size, [(one, one.offsets[:, None]) for one in layers])
            whole = self.under(self.penalty, np.ones_like(self.free))
            products = whole.product(self.centring.to_parameters(np.eye(size)))
            self.matrix = self.centring.to_centred(products)

    @cached_property
    def factor(self) -> Cholesky:
        matrix = self.matrix[np.ix_(self.free, self.free)]
        if not self.is_network:  # the Hessian itself shows the parameters' units
            return Cholesky(matrix, unit_scales(matrix.diagonal()))
        # A saturated hidden unit has almost no curvature. Scaled by its own diagonal, it would be
        # given a huge step, so each scale is one common factor times the spread of its input.
        scales = np.where(self.scales > 0, self.scales, 1)[self.free]
        largest = np.abs(matrix / scales / scales[:, None]).max(initial=0)
        return Cholesky(matrix, scales * np.sqrt(largest or 1))

    def precondition(self, gradient: Array) -> Array:
        gradient = self.centring.to_centred(gradient)
        step = np.zeros_like(gradient)
        if self.is_formed:
            step[self.free] = self.factor.solve(gradient[self.free])
        else:
            diagonal = self.scales**2 + self.penalty.diagonal
            known = self.free & (diagonal > 0)  # the weight of a constant column has no curvature
            step[known] = gradient[known] / diagonal[known]
        return self.centring.to_parameters(step)

    def step_from_saddle(self, gradient: Array, to_beat: float) -> Array | None:
        """A step along negative curvature to a value below `to_beat`, if one is found.

        Conjugate gradients almost surely meet any such curvature on a random right-hand side.
        """
        target = np.random.default_rng(0).normal(size=len(self.vector)) * self.scales * self.free
        _, direction = conjugate_gradients(self.product, self.precondition, target, FULL_ACCURACY)
        if direction is None:
            return None
        direction /= -np.copysign(np.linalg.norm(direction * self.scales), gradient @ direction)
        for length in SADDLE_STEPS:
            if self.objective.value_at(self.vector + length * direction) < to_beat:
                return length * direction
        return None


def hessian_product(
    objective: Objective, vector: Array, directions: Array, traces: Traces | None = None
) -> Array:
    """The Hessian of an objective at `vector`, times each column of `directions`."""
    rows = objective.rows
    of_block = partial(_block_product, BlockLoss.of(objective), vector, directions, traces)
    of_loss = rows.sum(of_block) / rows.divisor(objective.loss.class_weights)
    return of_loss + objective.penalty.product(vector, directions)


def _block_product(
    loss: BlockLoss, vector: Array, directions: Array, traces: Traces | None, block: Batch
) -> Array:
    traces = {} if traces is None else traces
    if block.first_row not in traces:
        traces[block.first_row] = hvp(
            lambda arrays: loss.total(block, loss.forward(block, arrays)[0]),
            loss.layout.split(vector),
        )
    times = traces[block.first_row]
    return np.array([loss.layout.flat(times(direction)) for direction in directions.T]).T


def conjugate_gradients(
    product: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    target: Array,
    accuracy: float,
    negligible: float = 0,
) -> tuple[Array, Any]:
    """Solve `H x = target` by preconditioned conjugate gradients.

    It stops when `r @ precondition(r)`, for the residual r, is `negligible` or has shrunk by the
    factor `accuracy**2`.
    Unlike SciPy's `cg`, it also stops at a direction without positive curvature, with an x that
    still leads downhill. It returns x, and that direction or None.
    """
    solution, residual = np.zeros_like(target), target
    direction = precondition(residual)
    size = first_size = residual @ direction
    if size <= negligible:
        return direction, None
    for iteration in range(MAX_ITERATIONS):
        image = product(direction)
        curvature = direction @ image
        if not curvature > 0:
            return solution if iteration else direction, direction
        solution = solution + size / curvature * direction
        residual = residual - size / curvature * image
        preconditioned = precondition(residual)
        size, previous_size = residual @ preconditioned, size
        if size <= max(accuracy**2 * first_size, negligible):
            break
        direction = preconditioned + size / previous_size * direction
    return solution, None
