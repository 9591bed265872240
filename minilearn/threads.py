"""Our own threads in place of BLAS's, within whatever limit the user has set."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, reduce
from typing import Any

_lock = threading.Lock()
_users = 0
_found: list[int] = []


@cache
def _libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  (it brings a BLAS of its own, which must be listed too)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def single_threaded_blas() -> Iterator[int]:
    """Hold BLAS to one thread, and yield the number of threads that it was allowed.

    The setting is the whole process's, so the last user to leave is the one who restores it.
    """
    global _users, _found
    with _lock:
        if _users == 0:
            _found = [library.num_threads for library in _libraries()]
            for library in _libraries():
                library.set_num_threads(1)
        _users += 1
    try:
        asked = os.environ.get("OMP_NUM_THREADS", "")
        yield min(_found, default=int(asked) if asked.isdigit() else os.cpu_count() or 1)
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                for library, threads in zip(_libraries(), _found):
                    library.set_num_threads(threads)


def add(a: Any, b: Any) -> Any:
    """`a + b`, but entry by entry for tuples, and None for None."""
    if type(a) is tuple:
        return tuple(map(add, a, b))
    return None if a is None else a + b


def map_and_add(
    function: Callable[[Any], Any], items: Sequence[Any], is_quick: bool = False
) -> Any:
    """The results added in the order of the items, so the number of threads never shows.

    `is_quick` says that the work would be over before threads have started.
    """
    with single_threaded_blas() as threads:
        if is_quick or min(threads, len(items)) <= 1:
            return reduce(add, map(function, items))
        with ThreadPoolExecutor(threads) as pool:
            try:
                return reduce(add, pool.map(function, items))
            finally:
                pool.shutdown(cancel_futures=True)
