"""`Newton` and `LBFGS`: optimizers whose step is one iteration of `minimize`."""

from __future__ import annotations

from typing import Any

import numpy as np

from minilearn import refusals
from minilearn.engine import Array, check_amount, check_count
from minilearn.objective import Objective
from minilearn.optimizers import Optimizer
from minilearn.solvers.plan import Plan
from minilearn.solvers.solver import MEMORY, Solver, numerical_settings


class SecondOrder(Optimizer):
    """What `Newton` and `LBFGS` share, which is everything but `method`."""

    __slots__ = ("_solver",)  # it refers to the rows, and a slot is neither saved nor pickled
    method: str
    checkpoint_keys = ("tol", "memory", "progress")
    is_proximal = True

    def __init__(self, tol: float | None, memory: int) -> None:
        self.tol = None if tol is None else check_amount("tol", tol)
        self.memory = check_count("memory", memory)
        self.progress: dict[str, Any] = {}  # the solver's state after the last step, as plain data
        self._solver: Solver | None = None

    def step(self, objective: Objective) -> float:
        self._check(objective := objective.in_training())
        with numerical_settings(objective.layout.size):
            solver = self._solver_for(objective)
            solver.iterate()
            vector, value = solver.try_last_step()
        if value < -(np.finfo(float).max ** 0.5):  # only overflow has ended the line search
            raise ValueError(
                "The loss falls without limit, so it has no minimum. Check its sign: an optimizer "
                "minimises, so a log-likelihood needs a minus."
            )
        objective.move_to(vector)
        self.stop_reason = solver.reason
        self.progress = solver.to_saved() | {"last": (vector, value)}
        self._solver = solver
        return value

    def _solver_for(self, objective: Objective) -> Solver:
        """The solver goes on from the last step, unless the model or the problem has changed."""
        solver = getattr(self, "_solver", None)
        self.release()  # a step that fails would leave the solver half changed
        vector = self._last_vector(objective)
        if solver and solver.point.vector is vector and solver.objective.rows is objective.rows:
            solver.objective, solver.tol = objective, self.tol
            return solver
        solver = Solver(objective, Plan.of(objective), self.tol, self.method, self.memory)
        if vector is None:
            solver.start(objective.vector())
        else:
            solver.restore(vector, self.progress)
        return solver

    def _last_vector(self, objective: Objective) -> Array | None:
        """Where the last step ended, if the model is still there and has the same value."""
        if not self.progress.get("hessian"):
            return None
        vector, value = self.progress["last"]  # it has digits that a float32 model lacks
        is_there = np.array_equal(vector.astype(objective.layout.dtype), objective.vector())
        is_same = is_there and objective.value_at(vector) == value
        return vector if is_same and objective.penalty.allows(vector) else None

    def _check(self, objective: Objective) -> None:
        refusals.check_trainable(objective.layout.trainable)
        cause = f"{type(self).__name__} compares the loss from step to step, so it needs"
        if objective.is_batch:
            raise ValueError(
                f"{cause} all rows each time. Pass X and y with no batch_size, or use SGD or Adam "
                "for minibatches and streams."
            )
        if objective.is_noisy or objective.layout.random_layers:
            raise ValueError(
                f"{cause} the same loss each time, but this model is random in training, as with "
                "Dropout. Use SGD or Adam, or take the random layer out and pass l2."
            )

    def release(self) -> None:
        self._solver = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


class Newton(SecondOrder):
    """Newton's method with a line search: `parameters -= t * inverse(Hessian) @ gradient`.

    On many rows it solves a sample first, and keeps the sample's Hessian for as long as that
    works. With many parameters it uses conjugate gradients and forms no matrix. It stops when the
    estimated distance of the loss from its minimum is below `tol` times the loss: by default
    1e-11, but 2e-9 once rows times parameters pass 20 million.

    >>> from minilearn import Linear, MSELoss, Objective
    >>> model = Linear(1, rng=0)
    >>> loss = Newton().step(Objective(model, MSELoss(), [0, 1, 2], [1, 3, 5]))
    >>> model([3]).round(6)
    array([[7.]])
    """

    method = "newton"

    def __init__(self, tol: float | None = None) -> None:
        super().__init__(tol, MEMORY)


class LBFGS(SecondOrder):
    """Limited-memory BFGS with a line search: curvature from the last `memory` gradients.

    Gradients alone can miss a flat valley, so it takes a Newton step before it says "converged".
    With few parameters it also takes one after `memory` steps. `tol` is as for `Newton`.

    >>> from minilearn import Linear, MSELoss, Trainer
    >>> Trainer(Linear(1, rng=0), MSELoss(), LBFGS()).fit([0, 1, 2], [1, 3, 4]).stop_reason
    'converged'
    """

    method = "lbfgs"

    def __init__(self, tol: float | None = None, memory: int = MEMORY) -> None:
        super().__init__(tol, memory)
