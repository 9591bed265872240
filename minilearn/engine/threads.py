"""Our own threads in place of BLAS's, within whatever limit the user has set."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, reduce
from typing import Any

_lock, _this_thread = threading.Lock(), threading.local()
_found: dict[int, list[int]] = {}  # for each thread that holds BLAS, the limits to put back


@cache
def _libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  (it brings a BLAS of its own, which must be listed too)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


def _is_per_thread(library: Any) -> bool:
    """Whether a limit holds only for the thread that set it, and not for the whole process."""
    return library.internal_api == "mkl" or getattr(library, "threading_layer", "") == "openmp"


def _set_limit(library: Any, threads: int) -> None:
    """threadpoolctl lets one thread own OpenBLAS's limit, and ignores the rest. We own nothing."""
    disown = getattr(library, "clear_controlling_thread", lambda force: None)
    disown(force=True)
    library.set_num_threads(threads)
    disown(force=True)


@contextmanager
def single_threaded_blas() -> Iterator[int]:
    """Hold BLAS to one thread, and yield the number of threads that it was allowed."""
    me = threading.get_ident()
    if is_outermost := me not in _found:
        _hold(me)
    try:
        yield min(_found[me]) if _found[me] else _threads_without_blas()
    finally:
        if is_outermost:
            _release(me)


def _threads_without_blas() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdigit() else os.cpu_count() or 1


def _hold(me: int) -> None:
    """A limit of the whole process is found by the first thread, and put back by the last."""
    with _lock:
        first = next(iter(_found.values()), None)
        _found[me] = [
            library.num_threads if first is None or _is_per_thread(library) else first[i]
            for i, library in enumerate(_libraries())
        ]
        for library in _libraries():
            _set_limit(library, 1)


def _release(me: int) -> None:
    with _lock:
        for library, threads in zip(_libraries(), _found.pop(me)):
            if not _found or _is_per_thread(library):
                _set_limit(library, threads)


def _hold_in_pool_thread() -> None:
    _this_thread.is_in_pool = True
    for library in filter(_is_per_thread, _libraries()):
        library.set_num_threads(1)


def equal_runs(rows: int, count: int) -> list[slice]:
    return [slice(rows * i // count, rows * (i + 1) // count) for i in range(count)]


def add_up(results: Iterable[Any]) -> Any:
    """The sum of the results, in order.

    Tuples are added entry by entry, lists are joined, and None counts as nothing.
    """
    return reduce(_add, results, None)


def _add(total: Any, result: Any) -> Any:
    if result is None:
        return total
    if type(result) is tuple:
        return tuple(map(_add, total or [None] * len(result), result))
    if type(result) is list:  # extending a list of our own keeps the time linear
        total = total or []
        total.extend(result)
        return total
    return result if total is None else total + result


def map_and_add(function: Callable[[Any], Any], items: Sequence[Any], threaded: bool = True) -> Any:
    """The results added in the order of the items, so the number of threads never shows."""
    if hasattr(_this_thread, "is_in_pool"):  # all threads are at work already
        return add_up(map(function, items))
    with single_threaded_blas() as threads:
        if not threaded or min(threads, len(items)) <= 1:
            return add_up(map(function, items))
        with ThreadPoolExecutor(threads, initializer=_hold_in_pool_thread) as pool:
            try:
                return add_up(pool.map(function, items))
            finally:
                pool.shutdown(cancel_futures=True)
