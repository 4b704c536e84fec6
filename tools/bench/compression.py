"""Measures the default compression of anchor caches at 25%, and prints Markdown tables.

python -m tools.bench.compression [flow] [abupt] [--anchors 8192] [--chunk 2048] [--threads N]

`flow` is the error on the trained flow model. `abupt` is the speed at the published width, and
needs the export extra or `--bundle`. With one thread, times are CPU time. Exits with 1 on a miss.
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

import ortkv
from ortkv._apps.demo import flow
from tools.bench.protocol.workloads import Fields
from tools.measure import Job, best_seconds, table

KEEP, BODIES, FLOW_ANCHORS = 0.25, 12, (1024, 2048)
DEFAULT = ortkv.Compression(KEEP)
REPAIRED = ortkv.Compression(KEEP, repair=ortkv.TwinKV(), merge=False)


def flow_errors(model: Path) -> bool:
    fields, met, rows = Fields(model), True, []
    for anchors in FLOW_ANCHORS:
        errors = []
        for number in range(BODIES):
            sample, exact = fields.sample(number, anchors)
            assert sample.fewer_anchors is not None
            caches = sample.session.compress(exact, DEFAULT), sample.fewer_anchors(KEEP)
            errors.append([sample.loss(cache)["loss"] for cache in caches])
        (ours, fewer), worst = np.mean(errors, 0), np.max(errors, 0)[0]
        rows.append([anchors, *(f"{x:.2%}" for x in (ours, worst, fewer)), f"{ours / fewer:.2f}"])
        met &= bool(worst <= 0.02 and ours <= fewer / 2)
    header = ["anchors a domain", "`keep=0.25`", "worst body", "a quarter of the anchors", "ratio"]
    print(table(header, rows))
    return met


def abupt_speed(options: argparse.Namespace) -> bool:
    bundle = options.bundle or ortkv.optimize("abupt", check=False)
    session = ortkv.Session(bundle, threads=options.threads)
    clock = time.process_time if options.threads == 1 else time.perf_counter
    feeds = flow.sample_feeds(flow.Body(), anchors=options.anchors, queries=options.chunk)
    anchors, queries = session.partition(feeds)
    exact = session.prime(anchors)
    small = session.compress(exact, DEFAULT)
    calls: dict[str, Job] = {
        "`prime`": partial(session.prime, anchors),
        "a chunk, exact": partial(session.query, exact, queries, options.chunk),
        "a chunk, 25% kept": partial(session.query, small, queries, options.chunk),
        "choosing keys, with repair": partial(session.compress, exact, REPAIRED),
        "choosing keys and merging (the default)": partial(session.compress, exact, DEFAULT),
    }
    best = best_seconds(list(calls.values()), options.rounds, clock)
    prime, whole, fast, repair, merge = best
    payback = merge / (whole - fast) if fast < whole else float("inf")
    notes = [
        "",
        f"{exact.nbytes / 1e6:.0f} MB",
        f"{small.nbytes / 1e6:.0f} MB, {whole / fast:.2f} times as fast",
        f"{repair / prime:.0%} of `prime`",
        f"{merge / prime:.0%} of `prime`, paid back in {payback:.1f} chunks",
    ]
    rows = zip(calls, (f"{seconds:.2f}" for seconds in best), notes, strict=True)
    print(table(["step", "seconds", ""], rows))
    return whole / fast >= 2.5 and repair < prime / 4 and payback <= 4


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="flow|abupt", default=["flow", "abupt"])
    parser.add_argument("--flow", type=Path, default=flow.MODEL, help="another trained flow model")
    parser.add_argument("--bundle", type=Path, help="from `ortkv optimize abupt -o BUNDLE`")
    parser.add_argument("--anchors", type=int, default=8192, help="for each domain")
    parser.add_argument("--chunk", type=int, default=2048, help="queries for each domain")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=3, help="the first also loads the graphs")
    options = parser.parse_args()
    parts = {"flow": partial(flow_errors, options.flow), "abupt": partial(abupt_speed, options)}
    if unknown := set(options.parts) - set(parts):
        parser.error(f"expected flow or abupt, not {min(unknown)}")
    missed = [name for name in options.parts if not parts[name]()]
    if missed:
        print(f"Missed a target: {', '.join(missed)}", file=sys.stderr)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
