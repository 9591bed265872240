"""Parallel sums over blocks of rows, whose results do not depend on the number of threads.

BLAS is limited to one thread, and a pool of Python threads works on separate blocks instead. The
pool has as many threads as BLAS was allowed, so limits such as OMP_NUM_THREADS still apply.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, reduce
from typing import Any

_lock, _this_thread = threading.Lock(), threading.local()
# For each thread that is inside `single_threaded_blas`, the limit to restore in each library.
_saved_limits: dict[int, list[int]] = {}


@cache
def _libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  (SciPy loads its own BLAS, which must be limited too)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


def _is_per_thread(library: Any) -> bool:
    """Whether a limit holds only for the thread that set it, and not for the whole process."""
    return library.internal_api == "mkl" or getattr(library, "threading_layer", "") == "openmp"


def _set_limit(library: Any, threads: int) -> None:
    """Set the limit, and leave any thread free to change it later.

    threadpoolctl makes the first thread that sets OpenBLAS's limit its owner, and ignores others.
    """
    disown = getattr(library, "clear_controlling_thread", lambda force: None)
    disown(force=True)
    library.set_num_threads(threads)
    disown(force=True)


@contextmanager
def single_threaded_blas() -> Iterator[int]:
    """Limit BLAS to one thread, and yield the number of threads that it was allowed before."""
    thread = threading.get_ident()
    if is_outermost := thread not in _saved_limits:
        _limit_blas(thread)
    try:
        yield min(_saved_limits[thread]) if _saved_limits[thread] else _threads_without_blas()
    finally:
        if is_outermost:
            _restore_blas(thread)


def _threads_without_blas() -> int:
    """The threads to use where threadpoolctl finds no BLAS, as with Apple's Accelerate."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdigit() else os.cpu_count() or 1


def _limit_blas(thread: int) -> None:
    """When fits overlap, the first saves the process's limit, and the last restores it."""
    with _lock:
        first = next(iter(_saved_limits.values()), None)
        _saved_limits[thread] = [
            library.num_threads if first is None or _is_per_thread(library) else first[i]
            for i, library in enumerate(_libraries())
        ]
        for library in _libraries():
            _set_limit(library, 1)


def _restore_blas(thread: int) -> None:
    with _lock:
        for library, threads in zip(_libraries(), _saved_limits.pop(thread)):
            if not _saved_limits or _is_per_thread(library):
                _set_limit(library, threads)


def _start_pool_thread() -> None:
    _this_thread.is_in_pool = True
    for library in filter(_is_per_thread, _libraries()):
        library.set_num_threads(1)


def equal_slices(rows: int, count: int) -> list[slice]:
    """`count` slices of nearly equal length that cover the rows."""
    return [slice(rows * i // count, rows * (i + 1) // count) for i in range(count)]


def add_up(results: Iterable[Any]) -> Any:
    """The sum of the results, in order.

    Tuples and dicts are added entry by entry, lists are joined, and None counts as nothing.
    """
    return reduce(_add, results, None)


def _add(total: Any, result: Any) -> Any:
    if result is None:
        return total
    if type(result) is tuple:
        return tuple(map(_add, total or [None] * len(result), result))
    if type(result) is dict:
        return {key: _add(total and total[key], item) for key, item in result.items()}
    if type(result) is list:  # extending a list of our own keeps the time linear
        total = total or []
        total.extend(result)
        return total
    return result if total is None else total + result


def map_and_add(function: Callable[[Any], Any], items: Sequence[Any], threaded: bool = True) -> Any:
    """`add_up(map(function, items))`, in threads. The order of the additions is fixed."""
    if hasattr(_this_thread, "is_in_pool"):  # a nested call: every thread is busy already
        return add_up(map(function, items))
    with single_threaded_blas() as threads:
        if not threaded or min(threads, len(items)) <= 1:
            return add_up(map(function, items))
        with ThreadPoolExecutor(threads, initializer=_start_pool_thread) as pool:
            try:
                return add_up(pool.map(function, items))
            finally:
                pool.shutdown(cancel_futures=True)
