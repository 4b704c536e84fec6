"""Measure a neighbour search's memory, and its time beside SciPy's k-d tree.

    python -m tools.bench.search

Each row of the first table is compiled and run in a fresh process.
"""

import argparse
import multiprocessing
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import ortkv
from tools.graphs import searches
from tools.measure import best_seconds, peak_bytes, processor, table, table_of

K = 32
ROLES = {"prime": ["q"], "query": ["c"]}


def clouds(centres: int, points: int) -> dict[str, np.ndarray]:
    """On a sphere, as a body's surface is."""
    rng = np.random.default_rng(0)
    p = rng.normal(size=(1, points, 3)).astype("f4")
    p /= np.linalg.norm(p, axis=-1, keepdims=True)
    return {"c": p[:, rng.choice(points, centres, replace=False)], "p": p}


def whole_job(
    body: str, where: str, target: str, native: bool, fixed: bool, centres: int, points: int
) -> dict[str, str]:
    os.environ["ORTKV_NO_NATIVE"] = "" if native else "1"
    lengths = (f"1,{n if fixed else name},3" for n, name in ((centres, "Q"), (points, "N")))
    model = searches.search_model(body, centres=next(lengths), points=next(lengths), k=K)
    feeds = clouds(centres, points)
    if where == "prime":
        model, feeds["q"] = searches.with_unused_query(model), np.zeros((1, 1), "f4")
    bundle = ortkv.optimize(model, query=ROLES[where], target=target)
    assert bundle.manifest.report["checked"], "the self-check compared nothing"
    session, start = ortkv.Session(bundle, threads=1), time.perf_counter()
    session.run(None, feeds)
    seconds, child = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return {
        "seconds": f"{seconds:.3f}",
        "peak MB": f"{peak_bytes() / 1e6:.0f}",
        "the self-check's, MB": f"{peak_bytes(child) / 1e6:.0f}",
    }


def memory(centres: int, points: int) -> str:
    plain, expanded = (d + searches.NEAREST for d in (searches.SQUARED, searches.EXPANDED))
    cases = {
        "kernel, in `prime`": (plain, "prime", "onnxruntime", True, False),
        "kernel, in `query`": (plain, "query", "onnxruntime", True, False),
        "kernel, fixed shapes": (plain, "query", "onnxruntime", True, True),
        "`ORTKV_NO_NATIVE=1`, in `prime`": (plain, "prime", "onnxruntime", False, False),
        "portable, in `query`": (plain, "query", "portable", True, False),
        "`cdist`'s form, tiled, in `prime`": (expanded, "prime", "onnxruntime", True, False),
    }
    rows = []
    for name, case in cases.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows.append({"search": name} | pool.submit(whole_job, *case, centres, points).result())
    return table_of(rows)


def beside_scipy(centres: int, points: int, threads: int) -> str:
    """Both build their tree and then search it."""
    from scipy.spatial import KDTree

    feeds, radius = clouds(centres, points), 0.05
    c, p = feeds["c"][0], feeds["p"][0]
    theirs = {
        f"nearest {K}": lambda: KDTree(p).query(c, K, workers=threads),
        f"first {K} within {radius}": lambda: KDTree(p).query_ball_point(
            c, radius, workers=threads, return_sorted=True
        ),
    }
    rows = []
    for name, body in zip(theirs, (searches.NEAREST, searches.FIRST_WITHIN), strict=True):
        model = searches.search_model(searches.SQUARED + body, k=K, radius=radius**2)
        session = ortkv.Session(ortkv.optimize(model, query=["c"], check=False), threads=threads)

        def ours(session: ortkv.Session = session) -> object:
            return session.query(session.prime({"p": feeds["p"]}), {"c": feeds["c"]})

        jobs = [ours, partial(session.prime, {"p": feeds["p"]}), theirs[name]]
        rows.append([name, *(f"{1e3 * s:.0f}" for s in best_seconds(jobs, 7))])
    return table(["search", "ortkv, ms", "of which the tree", "SciPy, ms"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=65536)
    parser.add_argument("--threads", type=int, default=1, help="for the times beside SciPy's")
    parser.add_argument("--only", choices=["memory", "time"])
    args = parser.parse_args()
    print(processor())
    if args.only != "time":
        print(f"\n4,096 centres, {args.points:,} points\n\n{memory(4096, args.points)}")
    if args.only != "memory":
        print(f"\n16,384 centres\n\n{beside_scipy(16384, args.points, args.threads)}")


if __name__ == "__main__":
    main()
