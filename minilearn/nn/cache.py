"""The one cache. The trainer and the optimizer ask about the same points, and a pass is dear."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minilearn.engine.checks import Array
from minilearn.objective import Objective

MOST_POINTS = 4  # a line search's start, its best point and its latest, and a sample's


class Cache:
    """Stands in for `Objective.mean_loss`. The rows must not be changed in place meanwhile.

    It knows a point by the rows, the vector and all that the model and the loss hold. The penalty
    is no part of it, so a change of penalty costs no pass.
    """

    def __init__(self, mean_loss: Callable[..., tuple[float, Any]]) -> None:
        self.mean_loss = mean_loss
        self.known: list[tuple[Any, tuple[float, Any]]] = []  # a long key is slow to hash
        self.hessian: tuple[Any, Any] = None, None  # the latest one, after its key
        self.hessian_place: tuple[Any, Any] = None, None  # its rows and its vector

    def __call__(
        self, objective: Objective, vector: Array, with_gradient: bool
    ) -> tuple[float, Any]:
        if objective.is_batch:
            return self.mean_loss(objective, vector, with_gradient)
        key = key_of(objective, vector)
        place = next((i for i, (own, _) in enumerate(self.known) if own == key), None)
        known = None if place is None else self.known.pop(place)[1]
        if known is None or (with_gradient and known[1] is None):
            known = self.mean_loss(objective, vector, with_gradient)
        self.known = [*self.known[1 - MOST_POINTS :], (key, known)]
        return known[0], known[1].copy() if with_gradient else None


def key_of(objective: Objective, vector: Array) -> tuple[Any, ...]:
    layout, (training, seeds) = objective.layout, objective.mode
    can_tell = training and not layout.is_built_in  # only a user's layer asks for the mode
    arrays = vector.tobytes(), *objective.snapshot.contents()
    return objective.rows, layout, can_tell, *[seed for _, seed in seeds], arrays


def cached(objective: Objective) -> Objective:
    """The same objective, which now reuses its last few results."""
    if isinstance(objective.mean_loss, Cache):
        return objective
    return objective.replace(mean_loss=Cache(objective.mean_loss))


def cached_hessian(objective: Objective, vector: Array, options: Any, measure: Any) -> Any:
    """`measure()`, unless the objective is cached and was last asked for this very Hessian."""
    if not isinstance(cache := objective.mean_loss, Cache):
        return measure()
    if cache.hessian[0] != (key := (options, *key_of(objective, vector))):
        cache.hessian = None, None  # two need not fit in memory together
        cache.hessian, cache.hessian_place = (key, measure()), (objective.rows, vector)
    return cache.hessian[1]


def hessian_place(objective: Objective) -> Array | None:
    """The vector at which a Hessian of these rows would cost nothing, if there is one."""
    if isinstance(cache := objective.mean_loss, Cache) and cache.hessian_place[0] is objective.rows:
        return cache.hessian_place[1]
    return None
