"""`Newton` and `LBFGS`: one loop, which differs only in how often it measures the curvature.

Each step goes along `-B g`, where B is near the inverse Hessian: the last one measured, or a
diagonal guess, with a BFGS update for each step since. `g B g / 2` then estimates the gap to
the minimum. As a share of the loss it has no units, and it decides when to stop.
"""

from __future__ import annotations

import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from minilearn.arrays import Array, check_amount, check_count
from minilearn.objective.curvature import logit_moves
from minilearn.objective.objective import Objective
from minilearn.optim import inverse
from minilearn.optim.base import Optimizer
from minilearn.optim.line_search import Point, point_at, search
from minilearn.optim.problem import Problem
from minilearn.threads import single_threaded_blas


class _SecondOrder(Optimizer):
    most_linear: int  # the most parameters for which the Hessian is formed, for a linear model
    most_general = 150  # and for any other
    most_confirmed = 1000  # or there, only to confirm convergence

    def __init__(self, tol: float | None, memory: int) -> None:
        self.tol = None if tol is None else check_amount("tol", tol)
        self.memory = check_count("memory", memory)
        self._problem: Problem | None = None
        self.last: tuple[Array, float] | None = None  # where the last step ended, and the loss
        self._forget()

    def _forget(self) -> None:
        self.root: Array | None = None  # `root @ root.T` is the last inverse Hessian measured
        self.pairs: inverse.Pairs = []
        self.gaps: list[float] = []  # the relative gap at each point since that measurement
        self.is_sampled = False  # that Hessian is a sample's
        self.needs_products = False  # steps by the Hessian as a matrix have proved far too short
        self.floor = 0.0  # a loss below this is rounding

    def step(self, objective: Objective) -> float:
        if objective.is_batch:
            raise ValueError(
                f"{type(self).__name__} compares the loss from step to step, so it needs all rows "
                "each time. Leave out batch_size, or use SGD or Adam for minibatches."
            )
        problem = self._problem
        if not (problem and problem.objective is objective and problem.layout is objective.layout):
            problem = self._problem = Problem(objective)
        steady = single_threaded_blas() if problem.layout.size > 50 else nullcontext()
        with steady, objective.remembering(), np.errstate(all="ignore"):
            vector, last = objective.vector(), self.last
            if (
                last
                and (last[0].tobytes() == vector.tobytes())
                and last[1] == objective.value_at(vector)
            ):
                start = Point(vector, *objective.slope_at(vector))
            else:  # another model, other rows or another penalty
                self._forget()
                start = self._start(problem, vector)
            vector, value = self._finish(problem, self._advance(problem, start))
        objective.move_to(vector)
        self.last = vector, value
        return value

    def _start(self, problem: Problem, vector: Array) -> Point:
        """Where to set out from. It is never higher than `vector`."""
        objective = problem.objective
        fresh = problem.unsaturated(vector)
        point = Point(fresh, *objective.slope_at(fresh))
        if fresh is vector:
            return point
        value = objective.value_at(vector)
        for _ in range(10):
            if not point.value > value:
                return point
            point = self._advance(problem, point)
        self._forget()
        return Point(vector, *objective.slope_at(vector))

    def _advance(self, problem: Problem, start: Point) -> Point:
        """One step, and the decision whether it was the last."""
        objective, tol = problem.objective, self._tolerance(problem)
        self.floor = self.floor or 1e-16 * abs(start.value) or 1e-300
        end, downward = start, None
        if not (measured := self._should_measure(problem)):
            direction = -self._guess(problem, start.gradient)
            end = search(objective, start, direction)
        if not end.value < start.value:
            measured, (direction, downward) = True, self._measure(problem, start)
            end = search(objective, start, direction, flatten=0.1)  # make the most of it
            if self._has_matrix(problem) and _falls_short(start, end, direction):
                end = min(end, self._cautious_step(problem, start), key=lambda point: point.value)
        size = max(abs(end.value), self.floor)
        gap = -start.gradient @ direction / 2 / size
        self.needs_products |= measured and start.value - end.value > 3 * max(gap, 1e-14) * size
        if downward is not None and (gap <= tol or not end.value < start.value):  # a saddle
            end = search(objective, end, -np.copysign(1, end.gradient @ downward) * downward)
            gap = math.inf
        stuck = not end.value < start.value

        step, change = end.vector - start.vector, end.gradient - start.gradient
        if step @ change > 0:
            self.pairs = [*self.pairs, (step, change)][-self.memory :]
        ahead = -self._guess(problem, end.gradient)
        self.gaps = [*(self.gaps or [gap]), -end.gradient @ ahead / 2 / size]

        # An estimate counts only if it rests on a measured Hessian.
        done = measured and gap <= (max(tol, 1e-9) if stuck else tol)
        is_still = False
        if problem.is_linear and self.root is not None and not stuck:
            done = is_still = self.gaps[-1] <= tol and self._is_still(problem, end.vector, ahead)
        self.stop_reason = "converged" if done else "stalled" if stuck else None
        is_spent = (done or gap <= 1e-12) and not is_still
        if (is_spent or end.value < 1e-10) and problem.may_separate:
            separable = end.value < 1e-10 or _runs_off(problem, start, direction)
            self.stop_reason = "separable" if separable else self.stop_reason
        return end

    def _has_matrix(self, problem: Problem) -> bool:
        """Whether the model is linear, and small enough for its Hessian to be formed."""
        return problem.is_linear and problem.layout.size <= self.most_linear

    def _cautious_step(self, problem: Problem, start: Point) -> Point:
        """A step by a Hessian that saturated rows cannot mislead."""
        objective = problem.objective
        self.root = inverse.linear_root(objective, problem.features, start.vector, caution=0.1)
        return search(objective, start, -self._guess(problem, start.gradient), flatten=0.1)

    def _finish(self, problem: Problem, end: Point) -> tuple[Array, float]:
        """Take a last step if one will do. It needs no gradient at its end, so it costs half.

        On a small problem it adds digits. On a large one it takes the place of a full step.
        """
        gaps, tol, stay = self.gaps, self._tolerance(problem), (end.vector, end.value)
        if problem.is_large:  # would the gap be small enough, if it fell once more as it just did?
            is_open = problem.is_linear and self.root is not None and not self.stop_reason
            is_last = is_open and self.tol is None and 0 < gaps[-1] ** 2 <= tol * gaps[-2]
        else:
            is_last = self.stop_reason == "converged"
        if not is_last:
            return stay
        step = -self._guess(problem, end.gradient)
        if problem.is_large and not self._is_still(problem, end.vector, step / 30):
            return stay
        if not (value := problem.objective.value_at(end.vector + step)) <= end.value:
            return stay
        if problem.is_large:  # a step that misses its promise by a share s leaves s² of the gap
            miss = (end.value - value) / (-end.gradient @ step / 2) - 1
            if not gaps[-1] * miss**2 <= tol:
                return stay
        self.stop_reason = "converged"
        return end.vector + step, value

    def _tolerance(self, problem: Problem) -> float:
        if self.tol is not None:
            return self.tol
        return 2e-9 if problem.is_large else 1e-11 if problem.is_small else 1e-13

    def _is_still(self, problem: Problem, vector: Array, ahead: Array) -> bool:
        """A rare column, or one far outlier, can hide a long way to go behind a small gap."""
        is_quick = self.gaps[-1] <= 1e-4 * self.gaps[-2] and not problem.is_large
        if is_quick or self._tolerance(problem) > 1e-8 or not problem.objective.loss.links:
            return True
        rows = problem.sample if self.is_sampled and problem.sample else problem
        return not logit_moves(rows.objective, vector, ahead).any

    def _should_measure(self, problem: Problem) -> bool:
        raise NotImplementedError

    def _guess(self, problem: Problem, gradient: Array) -> Array:
        if (root := self.root) is not None:
            return inverse.with_pairs(lambda g: root @ (g @ root), self.pairs, gradient, False)
        base = inverse.diagonal_inverse(problem.objective, problem.units)
        return inverse.with_pairs(base, self.pairs, gradient, True)

    def _measure(self, problem: Problem, at: Point) -> tuple[Array, Array | None]:
        """Newton's direction, and one of downward curvature if any was seen."""
        objective, size, downward = problem.objective, len(at.vector), None
        self.gaps, self.is_sampled = [], False

        def solve(accuracy: float, enough: float = 0) -> Array:
            guess = partial(self._guess, problem)
            return inverse.conjugate_gradients(
                objective, at.vector, -at.gradient, guess, accuracy, enough
            )

        if self._has_matrix(problem):
            self.root, self.pairs = inverse.linear_root(objective, problem.features, at.vector), []
            if self.needs_products:  # the matrix rounds away what nearly equal columns differ in
                return solve(0.01, 1e-15 * abs(at.value)), None
            return -self._guess(problem, at.gradient), None
        if size > self.most_general:
            direction = solve(0.3)
            if problem.is_linear or -at.gradient @ direction > 1e-8 * abs(at.value):
                return direction, None
            if size > self.most_confirmed:  # the units are unknown, so a rough solve proves little
                return solve(1e-8), inverse.downward_direction(objective, problem.units, at.vector)
        self.root, downward = inverse.general_root(objective, problem.units, at.vector)
        self.pairs = []
        return -self._guess(problem, at.gradient), downward

    def release(self) -> None:
        self._problem = None

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "_problem": None}

    __getstate__ = get_state  # a pickle must not carry the training rows


def _falls_short(start: Point, end: Point, step: Array) -> bool:
    """Whether Newton's step gained under a quarter of a promise that is more than rounding."""
    promised = -start.gradient @ step / 2
    return start.value - end.value < promised / 4 and promised > 1e-10 * abs(start.value)


def _runs_off(problem: Problem, start: Point, step: Array) -> bool:
    """Beside a true minimum, Newton's step moves no logit. Where some rows can be separated, it
    moves those towards their labels, for much of its gain, and so would every step after it."""
    if not problem.is_linear:
        return False
    moves = logit_moves(problem.objective, start.vector, step)
    promised = -start.gradient @ step * problem.objective.rows.total
    return not moves.away and moves.gain > 0.01 * promised > 0


class Newton(_SecondOrder):
    """Newton's method with a line search: `parameters -= t * inverse(Hessian) @ gradient`.

    On many rows it solves a sample first, and keeps the sample's Hessian for as long as that
    works. With many parameters it uses conjugate gradients and forms no matrix. It stops when the
    estimated gap to the minimum is below `tol` times the loss: by default 1e-11 or less, but
    2e-9 once rows times parameters pass 20 million.
    """

    most_linear = 2000

    def __init__(self, tol: float | None = None) -> None:
        super().__init__(tol, memory=20)

    def _should_measure(self, problem: Problem) -> bool:
        if self.root is None or problem.is_small or not problem.is_linear:
            return True
        # Keep the old Hessian while the gap falls fourfold a step, over the last two steps.
        recent = self.gaps[-3:]
        return len(recent) > 1 and recent[-1] > recent[0] * (0.5 if len(recent) == 2 else 1 / 16)

    def _start(self, problem: Problem, vector: Array) -> Point:
        if not self._has_matrix(problem) or not (sample := problem.sample):
            return super()._start(problem, vector)
        noise = len(vector) / sample.objective.rows.shape[0]  # the sample's own gap, roughly
        solver = Newton(tol=noise / 8)
        estimate = solver._start(sample, vector)
        for _ in range(20):
            estimate = solver._advance(sample, estimate)
            if solver.stop_reason:
                break
        point = point_at(problem.objective, estimate.vector)
        self.root = inverse.linear_root(sample.objective, problem.features, estimate.vector)
        self.is_sampled = True
        gap = np.sum((point.gradient @ self.root) ** 2) / 2
        # Only if `vector` is about as good on the sample is it worth a pass over all rows.
        margin = sample.objective.value_at(vector) - max(point.value, estimate.value)
        clearly_better = margin > 4 * max(gap, noise * abs(point.value))
        if clearly_better or point.value <= problem.objective.value_at(vector):
            return point
        if point.value - gap > problem.objective.value_at(vector) + 4 * gap:
            self.root = None  # the sample misled
        return super()._start(problem, vector)


class LBFGS(_SecondOrder):
    """Limited-memory BFGS with a line search: curvature from the last `memory` gradients.

    Gradients alone can miss a flat valley, so it takes a Newton step before it says "converged".
    With few parameters it also takes one after `memory` steps. `tol` is as for `Newton`.
    """

    most_linear = 1000

    def __init__(self, tol: float | None = None, memory: int = 20) -> None:
        super().__init__(tol, memory)

    def _should_measure(self, problem: Problem) -> bool:
        most = self.most_linear if problem.is_linear else self.most_general
        overdue = len(self.gaps) > self.memory and problem.layout.size <= most
        return overdue or bool(self.gaps and self.gaps[-1] <= self._tolerance(problem))
