"""`Plan`: every choice of method that depends on the size of a problem, made once for each fit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from minilearn.engine import Array, Batch, Rows, budgets, matrix
from minilearn.engine.links import Link
from minilearn.metrics import class_numbers
from minilearn.objective import Objective
from minilearn.solvers.structure import InputLayer, trace_model

# The default tolerance is tight unless passes over the rows are expensive. Below the loose one,
# rounding can make any step fail.
TIGHT_TOL, LOOSE_TOL = 1e-11, 2e-9
# A matrix for this many parameters is always affordable, even at one Hessian-vector product for
# each of its columns.
FEW_PARAMETERS = 250
# With more parameters, a Hessian of all rows costs more than the L-BFGS steps that it saves.
LBFGS_PARAMETERS = 400
# A sample must have this many times fewer rows than the data, or it saves too little, and this many
# rows for each parameter, or its Hessian is too noisy.
SAMPLE_RATIO = 8
# The fraction of a sample that is spread evenly over the classes, and again over the rare columns.
BALANCED_FRACTION = 0.3
# For each nearly constant column, a sample should hold this many of the rows in which it differs.
RARE_ROWS = 200

_overrides: ContextVar[dict[str, Any]] = ContextVar("overrides of Plan")


@dataclass(frozen=True, eq=False)
class Plan:
    """How to solve one model on one set of rows, under any penalty.

    These choices change the time that a fit takes. They never change which input is accepted.
    """

    rows: Rows
    input_layers: list[InputLayer]
    link: Link | None  # the model's final sigmoid or softmax
    has_classes: bool  # the labels look like classes, so that a sample should be balanced
    is_linear: bool  # the Hessian is `X^T diag(h) X` plus a diagonal
    has_cheap_hessian: bool  # forming the Hessian costs about as much as a gradient does
    has_expensive_passes: bool  # a pass over the rows outweighs Python's overhead
    max_dense: int  # the most parameters whose Hessian is formed as a dense matrix
    max_sample_size: int  # the most rows that fit in the memory for one sample
    sample_size: int  # the rows of the sample that stands in for the data, or 0 for no sample
    prefers_lbfgs: bool  # `minimize` uses L-BFGS, unless its caller names a method

    @staticmethod
    def of(objective: Objective) -> Plan:
        """Make it before giving the penalty a function whose curvature BFGS is to learn."""
        rows, parameters = objective.rows, objective.layout.size
        count = rows.shape[0]
        input_layers, is_linear, link = trace_model(objective)
        is_linear = is_linear and not objective.penalty.function
        has_cheap_hessian = count * parameters**2 <= budgets.CHEAP_WORK

        max_dense = FEW_PARAMETERS
        if is_linear:
            # With more parameters than the Hessian's rank, conjugate gradients are faster.
            max_rank = (count + 1) * input_layers[0].weight.shape[1]
            max_dense = min(max(max_rank, FEW_PARAMETERS), budgets.DENSE_PARAMETERS)

        cells_per_row = max(1, matrix(rows.head.x).cells // len(rows.head.y))
        max_sample_size = min(budgets.MEMORY_CELLS // cells_per_row, budgets.SAMPLE_ROWS)
        sample_size = min(count // SAMPLE_RATIO, max_sample_size)
        is_too_small = sample_size < max(budgets.PILOT_ROWS, SAMPLE_RATIO * parameters)
        if is_too_small or has_cheap_hessian or not is_linear:
            sample_size = 0

        plan = Plan(
            rows=rows,
            input_layers=input_layers,
            link=link,
            has_classes=objective.loss.has_minimum is False,
            is_linear=is_linear,
            has_cheap_hessian=has_cheap_hessian,
            has_expensive_passes=count * parameters > budgets.CHEAP_WORK,
            max_dense=max_dense,
            max_sample_size=max_sample_size,
            sample_size=sample_size,
            prefers_lbfgs=parameters > LBFGS_PARAMETERS and not sample_size,
        )
        return replace(plan, **_overrides.get({}))

    @staticmethod
    @contextmanager
    def override(**choices: Any) -> Iterator[None]:
        """Force these fields of each plan made inside `with`, to test any path on small data."""
        token = _overrides.set(_overrides.get({}) | choices)
        try:
            yield
        finally:
            _overrides.reset(token)

    @property
    def tol(self) -> float:
        """The default tolerance of `minimize`."""
        return LOOSE_TOL if self.has_expensive_passes else TIGHT_TOL

    def sampled(self, objective: Objective) -> Objective:
        """The objective on the sample, or the objective itself if the plan has no sample."""
        return objective.replace(rows=self._sample) if self.sample_size else objective

    @cached_property
    def _sample(self) -> Rows:
        """An importance sample, which favours heavy rows, rare classes and rare columns.

        A uniform sample would miss their rows, and with them whole directions of the Hessian. What
        is rare is estimated on the pilot sample.
        """
        rows, size, pilot = self.rows, self.sample_size, self.rows.pilot.batch.block()
        weights = pilot.weights * rows.shape[0] / len(pilot.y)
        unseen_weight = rows.total / len(pilot.y)  # assumed for whatever the pilot does not hold
        rate = size / rows.total  # a row's probability, for each unit of its weight

        classes, indices = np.unique(class_numbers(pilot.y) * self.has_classes, return_inverse=True)
        totals = np.append(np.bincount(indices, weights), 0) + unseen_weight
        rows_per_class = BALANCED_FRACTION * size / max(2, len(classes)) * self.has_classes
        class_rates = np.maximum((1 - BALANCED_FRACTION) * rate, rows_per_class / totals)
        is_balanced = np.ptp(class_rates[: max(2, len(classes))]) == 0
        class_rates *= size / (class_rates[:-1] @ totals[:-1])

        rare, usual, column_rates = np.zeros(0, int), np.zeros(0), np.zeros(0)
        if isinstance(pilot.x, np.ndarray) and pilot.x.ndim == 2:
            usual = np.median(pilot.x[:: len(pilot.y) // budgets.HEAD_ROWS + 1], axis=0)
            totals = weights @ (pilot.x != usual) + unseen_weight
            rare = np.flatnonzero(totals * rate < RARE_ROWS / 2)
            column_rates = (
                min(RARE_ROWS, BALANCED_FRACTION * size / max(1, len(rare))) / totals[rare]
            )

        def probabilities(block: Batch) -> Array:
            labels = class_numbers(block.y)
            nearest = np.searchsorted(classes[:-1], labels)
            rates = np.where(classes[nearest] == labels, class_rates[nearest], class_rates[-1])
            if len(rare):
                rates += (block.x[:, rare] != usual[rare]) @ column_rates
            return rates * block.weights

        is_uniform = rows.pilot.batch.weights is None and is_balanced and not len(rare)
        return rows.sample(size, None if is_uniform else probabilities)
