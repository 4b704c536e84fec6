"""Measure the peak float32 multiply-add rate: python tools/peak_fma.py [THREADS]"""

from __future__ import annotations

import ctypes
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ortkv import _native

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


def peak_gflops(threads: int, repeats: int = 15) -> float:
    job, rates = fma_burst(threads), []
    for _ in range(repeats):
        start = time.perf_counter()
        rates.append(job() / (time.perf_counter() - start) / 1e9)
    return max(rates)


if __name__ == "__main__":
    print(f"{peak_gflops(int(sys.argv[1]) if len(sys.argv) > 1 else 1):.0f} GFLOP/s")
