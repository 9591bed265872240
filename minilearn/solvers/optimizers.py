"""`Newton` and `LBFGS`: optimizers whose step is one iteration of `minimize`."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from minilearn.engine.checks import Array, check_amount, check_count
from minilearn.objective import Objective
from minilearn.optim.base import Optimizer
from minilearn.optim.state import State
from minilearn.solvers.hessian import Hessian
from minilearn.solvers.line_search import Point
from minilearn.solvers.plan import TIGHT_TOL, Plan
from minilearn.solvers.solver import MEMORY, Measurement, Progress, Solver, numerical_settings
from minilearn.solvers.structure import with_penalty


@dataclass
class Memory(State):
    """What an optimizer keeps between steps."""

    progress: Progress | None = None
    last: tuple[Array, float] | None = None  # the vector and the value at which the last step ended
    # These two refer to the rows. They are never saved, and are made again when they are needed.
    plan: Plan | None = None
    hessian: Hessian | None = None

    def to_saved(self) -> dict[str, Any]:
        progress = self.progress or Progress()
        measurement = progress.measurement and tuple(progress.measurement)
        return vars(progress) | {"measurement": measurement, "last": self.last}

    def restore(self, saved: dict[str, Any]) -> None:
        self.progress = Progress(**{field.name: saved[field.name] for field in fields(Progress)})
        self.progress.measurement = saved["measurement"] and Measurement(*saved["measurement"])
        self.last = saved["last"] and (saved["last"][0], saved["last"][-1])
        self.plan = self.hessian = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"plan": None, "hessian": None}


class SecondOrder(Optimizer):
    """What `Newton` and `LBFGS` share, which is everything but `method`."""

    method: str
    checkpoint_keys = ("tol", "memory", "progress")
    is_proximal = True

    def __init__(self, tol: float | None, memory: int) -> None:
        self.tol = None if tol is None else check_amount("tol", tol)
        self.memory = check_count("memory", memory)
        self.progress = Memory()

    def step(self, objective: Objective) -> float:
        self._check(objective)
        with numerical_settings(objective.layout.size):
            solver = self._solver(with_penalty(objective, objective.penalty))
            solver.iterate()
            vector, value, _ = solver.point
            if solver.reason == "converged" and not solver.plan.has_expensive_passes:
                # One more step doubles the correct digits, though the value may not show a gain.
                refined_value = objective.value_at(refined := solver.refined())
                if refined_value <= value + TIGHT_TOL * abs(value):
                    vector, value = refined, refined_value
        objective.move_to(vector)
        self.stop_reason = solver.reason
        self.progress = Memory(solver.progress, (vector, value), solver.plan, solver.hessian)
        return value

    def _solver(self, objective: Objective) -> Solver:
        """It goes on from the last step if the vector and its value are unchanged."""
        memory, vector = self.progress, objective.vector()
        self.progress = Memory()  # so that a Hessian can be freed before the next is measured
        if memory.progress and memory.last and np.array_equal(memory.last[0], vector):
            point = Point(vector, *objective.slope_at(vector))
            if point.value == memory.last[1] and objective.penalty.allows(vector):
                plan = memory.plan or Plan.of(objective)
                solver = Solver(objective, plan, self.tol, self.method, self.memory)
                solver.resume(point, memory.progress, memory.hessian)
                return solver
        solver = Solver(objective, Plan.of(objective), self.tol, self.method, self.memory)
        solver.start(vector)
        return solver

    def _check(self, objective: Objective) -> None:
        objective.check_trainable()
        cause = f"{type(self).__name__} compares the loss from step to step, so it needs"
        if objective.is_batch:
            raise ValueError(
                f"{cause} all rows each time. Pass X and y with no batch_size, or use SGD or Adam "
                "for minibatches and streams."
            )
        if objective.is_noisy or objective.mode.seeds:
            raise ValueError(
                f"{cause} the same loss each time, but this model is random in training, as with "
                "Dropout. Use SGD or Adam, or take the random layer out and pass l2."
            )

    def release(self) -> None:
        self.progress.plan = self.progress.hessian = None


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
