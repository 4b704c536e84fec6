"""Measure the processor's limits: python -m tools.bench.peak [THREADS]"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ortkv import _native
from tools.measure import best_seconds

ROUNDS = 4_000_000


def fma_burst(threads: int, rounds: int = ROUNDS) -> Callable[[], float]:
    """A job of nothing but multiply-adds in registers on each thread. It returns its FLOPs."""
    library = _native.library_path()
    if library is None:
        raise SystemExit("The native kernels are not built. `ortkv doctor` says why.")
    burst = ctypes.CDLL(str(library)).ortkv_fma_burst
    burst.argtypes, burst.restype = [ctypes.c_int64], ctypes.c_double
    if threads == 1:
        return lambda: burst(rounds)
    pool = ThreadPoolExecutor(threads)
    return lambda: sum(pool.map(burst, [rounds] * threads))


def peak_gflops(threads: int) -> float:
    job = fma_burst(threads)
    return job() / best_seconds([job], 15)[0] / 1e9


def read_bandwidth(threads: int) -> float:
    """GB/s, over arrays far larger than the processor's caches."""
    arrays = [np.ones(1 << 26, np.int32) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        (seconds,) = best_seconds([lambda: list(pool.map(np.max, arrays))], 10)
    return threads * arrays[0].nbytes / seconds / 1e9


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 1
    print(f"{peak_gflops(count):.0f} GFLOP/s, {read_bandwidth(count):.0f} GB/s")
