"""Timing and reporting, shared by the benchmarks."""

import ctypes
import multiprocessing
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path


def best_times(contestants: dict[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """The least time of each, in seconds. They take turns, so a slow spell hits all alike."""
    times = dict.fromkeys(contestants, float("inf"))
    for _ in range(rounds):
        for name, run in contestants.items():
            time.sleep(0.1)  # let the threads of the one before stop spinning
            start = time.perf_counter()
            run()
            times[name] = min(times[name], time.perf_counter() - start)
    return times


def peak_memory(run: Callable[[], object]) -> int:
    """The most bytes that Python and NumPy held at once during `run`, beyond those before it."""
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def peak_resident(run: Callable[[], object]) -> int:
    """The same for the whole process, Arrow's memory included, in a forked copy. Linux only."""

    def measure():
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = high_water()
        run()
        results.put(high_water() - before)

    def high_water():
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    fork = multiprocessing.get_context("fork")
    results = fork.Queue()
    fork.Process(target=measure).start()
    return results.get(timeout=300)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))
