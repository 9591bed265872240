"""Running functions on Dask: who runs them, and how they travel."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import numpy as np
from autograd.core import primitive_vjps
from autograd.extend import primitive


class _Local:
    """What we use of a `Client`, on a scheduler that has none."""

    def map(self, function: Callable[[Any], Any], items: Iterable[Any], **_: Any) -> list[Any]:
        import dask

        return list(dask.persist(*map(dask.delayed(function), items), optimize_graph=False))

    def gather(self, held: list[Any]) -> list[Any]:
        import dask

        return list(dask.compute(*held, optimize_graph=False))


def hold(lazy: list[Any]) -> list[Any]:
    """Start on these delayed values, and return a handle for each that keeps it."""
    import dask

    held = dask.persist(*lazy, optimize_graph=False)
    if (distributed := sys.modules.get("distributed")) and (found := distributed.futures_of(held)):
        futures = {future.key: future for future in found}
        return [futures[value.key] for value in held]
    return list(held)


def client_of(handle: Any) -> Any:
    if not hasattr(type(handle), "client"):
        return _Local()
    return handle.client or sys.modules["distributed"].get_client()  # a copied future has none


def first_error(handles: list[Any]) -> BaseException | None:
    """That of the earliest partition, whichever worker was the first to fail."""
    futures = (handle for handle in handles if hasattr(type(handle), "exception"))
    return next(filter(None, (future.exception() for future in futures)), None)


def run(packed: bytes, piece: Any) -> Any:
    """Put a piece through packed functions, each of which takes what the one before returned."""
    _pin = _hole_in_the_heap()
    for function in pickle.loads(packed):
        piece = function(*piece)
    return piece


def _hole_in_the_heap() -> Any:
    """Free memory that malloc cannot give back to the system while the result lives.

    Dask tells its workers' malloc to give back all that it can. Each block of rows would then
    get its scratch arrays as new pages, which costs more than the arithmetic on them.
    """
    return [np.empty(15_000) for _ in range(40)][-1]  # each is too small for a mapping of its own


def pack(functions: tuple[Any, ...]) -> bytes:
    """cloudpickle, except that autograd's primitives keep their derivative rules."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if not isinstance(item, FunctionType) or item not in primitive_vjps:
                return super().reducer_override(item)
            for name, module in list(sys.modules.items()):
                if name.startswith(("autograd.", "minilearn.")):
                    for attribute, value in vars(module).items():
                        if value is item:
                            return _imported, (name, attribute)
            state = vars(item)["fun"], primitive_vjps[item]
            return _unset_primitive, (), state, None, None, _set_primitive

    Pickler(buffer := io.BytesIO()).dump(functions)
    return buffer.getvalue()


def _imported(module: str, attribute: str) -> Any:
    return getattr(__import__(module, fromlist=[attribute]), attribute)


def _unset_primitive() -> Any:
    """Made in two steps, because a primitive's function and rule may refer back to it."""
    made: Any = primitive(lambda *args, **kwargs: made.fun(*args, **kwargs))
    return made


def _set_primitive(made: Any, state: tuple[Any, Any]) -> None:
    made.fun, primitive_vjps[made] = state
