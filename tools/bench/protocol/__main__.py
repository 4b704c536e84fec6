"""Runs each eviction policy with and without TwinKV repair, and prints Markdown tables.

python -m tools.bench.protocol FOLDER [--only fields|language] [--samples 8] [--seconds S]

Results are kept in FOLDER, and the same command resumes. Everything runs on one thread, and times
are CPU time. The language workloads download SmolLM2-135M-Instruct, and need the export extra.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import ortkv
from ortkv._apps.demo import flow
from ortkv._bundle.atomic import atomic_file
from ortkv._compression.policies import BUILT_IN
from tools.bench.protocol.report import EVICTED, key, report
from tools.bench.protocol.workloads import LONG, OPENINGS, SHORT, Fields, Language, Sample
from tools.measure import Job, best_seconds, peak_bytes

Maker = Callable[[int], tuple[Sample, ortkv.Cache]]


def settings(sample: Sample) -> Iterator[tuple[str, ortkv.Compression]]:
    merges = (False, True) if sample.fewer_anchors else (False,)
    for merge, policy, evicted, repair in product(merges, BUILT_IN, EVICTED, (False, True)):
        setting = ortkv.Compression(1 - evicted / 100, policy, repair, merge)
        yield key(policy + " merged" * merge, evicted, repair), setting


def compress(sample: Sample, exact: ortkv.Cache, setting: ortkv.Compression) -> ortkv.Cache:
    seen = sample.seen if setting.needs_queries else None
    return sample.session.compress(exact, replace(setting, fit=False), sample=seen)


def quality(make: Maker, number: int) -> dict[str, Any]:
    """Every setting starts from one exact cache."""
    sample, exact = make(number)
    results = {"exact": sample.loss(exact)}
    for name, setting in [*settings(sample), ("float16", ortkv.Compression(float16=True))]:
        cache = compress(sample, exact, setting)
        results[name] = sample.loss(cache) | cache.compression["receipts"]
    for evicted in EVICTED if sample.fewer_anchors else ():
        cache = sample.fewer_anchors(1 - evicted / 100)
        results[key("fewer anchors", evicted, False)] = sample.loss(cache)
    return results


def costs(make: Maker) -> dict[str, Any]:
    sample, exact = make(0)
    caches = {"exact": exact, "float16": compress(sample, exact, ortkv.Compression(float16=True))}
    for evicted in EVICTED:
        caches[f"{evicted}%"] = compress(sample, exact, ortkv.Compression(1 - evicted / 100))
    calls = {name: partial(sample.session.query, c, sample.call) for name, c in caches.items()}
    results: dict[str, Any] = {
        "bytes": {name: cache.nbytes for name, cache in caches.items()},
        "call": fastest(calls, rounds=15),
        "compress": {},
    }
    for name, setting in settings(sample):
        results["compress"] |= fastest({name: partial(compress, sample, exact, setting)}, rounds=2)
    results["peak_bytes"] = peak_bytes()
    return results | fastest({"prime": sample.prime}, rounds=1)


def fastest(calls: Mapping[str, Job], rounds: int) -> dict[str, float]:
    seconds = best_seconds(list(calls.values()), rounds, time.process_time)
    return dict(zip(calls, seconds, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=["fields", "language"])
    parser.add_argument("--samples", type=int, default=8, choices=range(2, len(OPENINGS) + 1))
    parser.add_argument("--seconds", type=float, help="start nothing new after this long")
    parser.add_argument("--flow", type=Path, default=flow.MODEL, help="another trained flow model")
    options = parser.parse_args()
    folder, started = options.folder, time.monotonic()
    folder.mkdir(parents=True, exist_ok=True)
    fields, language = Fields(options.flow), Language(folder)
    families: dict[str, dict[str, Maker]] = {
        "fields": {
            "fields": partial(fields.sample, anchors=1024),
            "fields-control": partial(fields.sample, anchors=128),
        },
        "language": {
            "continuation": partial(language.continuation, length=LONG),
            "retrieval": language.retrieval,
            "language-control": partial(language.continuation, length=SHORT),
        },
    }
    for family, workloads in families.items():
        if options.only not in (None, family):
            continue
        jobs = {
            f"{name}-{number}": partial(quality, make, number)
            for number, (name, make) in product(range(options.samples), workloads.items())
        }
        jobs[f"{family}-costs"] = partial(costs, next(iter(workloads.values())))
        for name, job in jobs.items():
            if not (path := folder / f"{name}.json").exists():
                if options.seconds and time.monotonic() - started > options.seconds:
                    sys.exit("Out of time. Run the same command again to go on.")
                with atomic_file(path) as staged:
                    staged.write_text(json.dumps(job()))
                print(f"{name}: {time.process_time():.0f} CPU seconds so far", file=sys.stderr)
        print(report(folder, family, options.samples))


if __name__ == "__main__":
    main()
