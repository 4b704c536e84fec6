"""Timing, memory and printed tables, for every tool. It needs only the standard library."""

import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

Job = Callable[[], object]


def best_seconds(
    jobs: Sequence[Job], rounds: int, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Each job's least time. The jobs take turns, so that a busy moment costs them all alike."""
    best = [float("inf")] * len(jobs)
    for _ in range(rounds):
        for index, job in enumerate(jobs):
            start = clock()
            job()
            best[index] = min(best[index], clock() - start)
    return best


def processor() -> str:
    """Its name, with the numbers that tell apart those that a virtual machine calls alike."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    info = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    return f"{info.get('model name')} (family {info.get('cpu family')}, model {info.get('model')})"


def peak_bytes(usage: resource.struct_rusage | None = None) -> int:
    """The most resident memory in `usage`, which by default is this process's."""
    usage = usage or resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """A table in Markdown."""
    names = list(header)
    first, *rest = (f"| {' | '.join(map(str, row))} |" for row in (names, *rows))
    return "\n".join([first, "|---" * len(names) + "|", *rest])


def table_of(rows: Iterable[Mapping[str, object]]) -> str:
    """A table in Markdown, from rows that name their columns."""
    listed = list(rows)
    return table(listed[0], (row.values() for row in listed))


def counts(tally: Counter[str]) -> str:
    return "\n".join(f"{count:>8,} {outcome}" for outcome, count in sorted(tally.items()))
