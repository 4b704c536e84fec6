"""The long mode of the differential property test.

    python tools/fuzz.py --graphs 20000 --jobs 2
    python tools/fuzz.py --show 1234

Graph N is a function of N alone, so a failure is repeated, with its graph, by --show N.
"""

import argparse
import gc
import random
import traceback
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from multiprocessing import get_context

import onnx
import onnxruntime

from tools.checks.fuzz import streams
from tools.checks.fuzz.differential import MODES, check, generate
from tools.measure import counts

TARGETS = ["portable", "cuda", "onnxruntime", "cuda", *["onnxruntime"] * 3]
_BLOCK = 1000  # graphs for which a worker lives


def run(number: int, show: bool = False) -> Counter[str]:
    onnxruntime.set_default_logger_severity(4)
    rng = random.Random(number)
    mode = MODES[number % 3]
    pooled = mode != "grow" and number % 10 in (1, 5)
    is_stream = mode == "grow" and number % 10 in (1, 3, 4, 8)
    case = streams.generate(rng) if is_stream else generate(rng, mode, number % 5 == 0, pooled)
    if show:
        print(case.mode, onnx.printer.to_text(case.model))
    try:
        return (streams.check if is_stream else check)(case, rng, TARGETS[number % len(TARGETS)])[1]
    except Exception as error:
        reason = traceback.format_exc() if show else f"{type(error).__name__}: {error}"[:300]
        print(f"graph {number} ({case.mode}): {reason}", flush=True)
        return Counter(["FAILED"])


def run_apart(numbers: range, jobs: int) -> Counter[str]:
    """In other processes. If one dies, halve the graphs until the one that killed it is found."""
    try:
        with ProcessPoolExecutor(jobs, get_context("fork")) as pool:
            return sum(pool.map(run, numbers, chunksize=10), Counter())
    except BrokenProcessPool:
        if middle := len(numbers) // 2:
            return run_apart(numbers[:middle], jobs) + run_apart(numbers[middle:], jobs)
        print(f"graph {numbers[0]}: the process died", flush=True)
        return Counter(["FAILED"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--graphs", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--show", type=int, metavar="N")
    args = parser.parse_args()
    if args.show is not None:
        tally = run(args.show, show=True)
    else:
        run(0)  # finishes the imports, which the collector then need not walk again
        gc.freeze()
        numbers = range(args.first, args.first + args.graphs)
        blocks = (numbers[start : start + _BLOCK] for start in range(0, len(numbers), _BLOCK))
        tally = sum((run_apart(block, args.jobs) for block in blocks), Counter())
    print(counts(tally))
    return int("FAILED" in tally)
