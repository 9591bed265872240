"""Parallel sums over blocks of rows, whose results do not depend on the number of threads.

BLAS is limited to one thread, and a pool of Python threads works on separate blocks instead. The
pool has as many threads as BLAS was allowed, so limits such as OMP_NUM_THREADS still apply.
"""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, reduce
from typing import Any

POOL_NAME = "minilearn-pool"  # the names of the pool's threads begin with this

# Where threadpoolctl finds no BLAS, as with Apple's Accelerate, the pool has this many threads.
_asked = os.environ.get("OMP_NUM_THREADS", "")
DEFAULT_THREADS = int(_asked) if _asked.isdigit() else os.cpu_count() or 1

_lock = threading.Lock()
# For each thread that is inside `single_threaded_blas`, the limit to restore in each library.
_saved_limits: dict[int, dict[Any, int]] = {}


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
def single_threaded_blas() -> Iterator[None]:
    """Limit BLAS to one thread. If fits overlap, the last to end restores the process's limit."""
    thread = threading.get_ident()
    if thread in _saved_limits:  # a nested call
        yield
        return
    with _lock:
        limits = {library: library.num_threads for library in _libraries()}
        for earlier in _saved_limits.values():  # these threads have already lowered the limit
            limits |= {library: n for library, n in earlier.items() if not _is_per_thread(library)}
        _saved_limits[thread] = limits
        for library in limits:
            _set_limit(library, 1)
    try:
        yield
    finally:
        with _lock:
            del _saved_limits[thread]
            for library, threads in limits.items():
                if not _saved_limits or _is_per_thread(library):
                    _set_limit(library, threads)


def _start_pool_thread() -> None:
    for library in filter(_is_per_thread, _libraries()):
        library.set_num_threads(1)


def equal_slices(count: int, size: int) -> list[slice]:
    """Slices of nearly equal length, at most `size`, that cover `count` rows."""
    slices = max(1, math.ceil(count / size))
    return [slice(count * i // slices, count * (i + 1) // slices) for i in range(slices)]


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
    if threading.current_thread().name.startswith(POOL_NAME):  # every thread is busy already
        return add_up(map(function, items))
    with single_threaded_blas():
        threads = min(_saved_limits[threading.get_ident()].values(), default=DEFAULT_THREADS)
        if not threaded or min(threads, len(items)) <= 1:
            return add_up(map(function, items))
        with ThreadPoolExecutor(threads, POOL_NAME, _start_pool_thread) as pool:
            return add_up(pool.map(function, items))  # an error cancels the items that are left
