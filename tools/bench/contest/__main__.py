"""Run ortkv beside its rivals, check that they agree, and write the tables and chart of the docs.

    python -m tools.bench.contest 2048 16384 smollm2 whisper

A workload is a number of anchors in each domain of AB-UPT, or a decoder's name.
"""

from __future__ import annotations

import argparse
import json
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from tools.bench.contest import decoders, fields, report
from tools.bench.contest.worker import Worker
from tools.bench.peak import peak_gflops, read_bandwidth
from tools.measure import processor

_SETTLE_SECONDS = 0.25  # for the last contender's threads to stop spinning
_TOLERANCE = 1e-4


def prepared(workload: str, args: argparse.Namespace) -> tuple[Any, Path, str, list[str]]:
    """The contenders' module, their files, a title and their names. Files are made only once."""
    if workload in decoders.MODELS:
        module, folder, title = decoders, args.out / workload, decoders.MODELS[workload]
        arguments, unable = [workload], decoders.unable(workload)
    else:
        peer = (args.peer or Path(fields.__file__).with_name("own_model.py")).resolve()
        module, folder = fields, args.out / f"{peer.stem}-{workload}-{args.queries}"
        title = f"{peer.stem if args.peer else 'AB-UPT'}, {workload} anchors a domain"
        arguments = [peer, int(workload), args.queries]
        unable = [fields.PLAIN, fields.SLIM] * (int(workload) > fields.MOST_ANCHORS_UNFUSED)
    names = [name for name in module.CONTENDERS if name not in (*unable, *args.skip)]
    folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(1) as pool:  # which gives its memory back
        if not (folder / "exported").exists():
            pool.submit(module.prepare, folder, *arguments).result()
            (folder / "exported").touch()
        if not (folder / "bundle").exists():
            pool.submit(module.compile_bundle, folder).result()
        for name in names:
            pool.submit(module.prepare_contender, folder, name).result()
    return module, folder, title, names


def largest_difference(outputs: list[list[float]], expected: list[list[float]]) -> float:
    pairs = zip(map(np.array, outputs), map(np.array, expected), strict=True)
    return float(np.max([abs(got - want).max() / abs(want).max() for got, want in pairs]))


def contest(workload: str, args: argparse.Namespace) -> report.Result:
    module, folder, title, names = prepared(workload, args)
    rows: dict[str, dict[str, Any]] = {name: {"prime": [], "chunk": []} for name in names}
    workers, expected, is_lossy = [], None, bool(module.LOSSY.intersection(names))
    for name in names:
        paths = decoders.packages_of(folder, name)
        workers.append(worker := Worker(module.__name__, name, folder, args.threads, paths))
        job = ["load", "prime", *["chunk"] * args.chunks]
        rows[name]["whole"] = sum(worker.ask(command) or 0 for command in job)
        outputs = worker.ask("outputs")
        expected = expected or outputs
        difference = largest_difference(outputs, expected)
        if name not in module.LOSSY and not difference <= _TOLERANCE:
            raise SystemExit(f"{name} differs from {names[0]} by {difference:.1e}.")
        error = module.error_of(outputs, expected) if is_lossy else difference
        rows[name] |= {"memory": worker.ask("memory"), "error": error}
    for turn in range(args.rounds):
        for command in ("prime", "chunk"):
            for worker in workers[:: -1 if turn % 2 else 1]:
                time.sleep(_SETTLE_SECONDS)
                rows[worker.name][command].append(worker.ask(command))
    for worker in workers:
        worker.close()
    limits = {"gflops": peak_gflops(args.threads), "bandwidth": read_bandwidth(args.threads)}
    settings = {key: getattr(args, key) for key in ("threads", "rounds", "chunks")}
    steps = decoders.STEPS if module is decoders else 1
    result = {"title": title, "baseline": module.BASELINE, "steps": steps, "contenders": rows}
    result |= {"measure": module.MEASURE if is_lossy else None, "processor": processor()}
    return result | limits | settings


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="+", help=f"numbers, or {', '.join(decoders.MODELS)}")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--peer", type=Path, help="another anchor model, as in own_model.py")
    parser.add_argument("--queries", type=int, default=2048, help="in each domain of a chunk")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chunks", type=int, default=8, help="in a whole job")
    parser.add_argument("--skip", action="append", default=[], metavar="CONTENDER")
    parser.add_argument("--prepare", action="store_true", help="export and compile, and stop")
    args = parser.parse_args()
    args.out = args.out.resolve()
    if unknown := [w for w in args.workloads if not w.isdigit() and w not in decoders.MODELS]:
        parser.error(f"no workload {unknown[0]}")
    if {fields.BASELINE, decoders.BASELINE} & {*args.skip}:
        parser.error("the baseline cannot be skipped")
    saved = args.out / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    for workload in args.workloads:
        if args.prepare:
            prepared(workload, args)
            continue
        result = contest(workload, args)
        results[result["title"]] = result
        print(report.table(result), flush=True)
        saved.write_text(json.dumps(results, indent=1))
        (args.out / "tables.md").write_text("\n".join(map(report.table, results.values())))
        report.chart(list(results.values()), args.out / "benchmarks.png")


if __name__ == "__main__":
    main()
