"""Measures fitted caches and audited runs on a trained flow model, and prints Markdown tables.

python -m tools.bench.budget [fitted] [run] [--flow MODEL.onnx]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np

import ortkv
from ortkv._apps.demo import flow
from ortkv._loss import relative_error
from tools.measure import processor, table

_ANCHORS, _FITTED_ROWS, _JUDGED_ROWS, _BODIES, _SHARES = 4096, 4096, 2048, 4, (8, 16, 32)
_METHODS = {
    "merged": {"fit": False},
    "values fitted, `fit_steps=0`": {"fit_steps": 0},
    "fitted": {},
}


def fitted(bundle: Path, options: argparse.Namespace) -> None:
    """The worst output of the worst body, on queries that the fit did not see."""
    session = ortkv.Session(bundle)
    errors, seconds = np.zeros((2, _BODIES, len(_METHODS), len(_SHARES)))
    for body in range(_BODIES):
        rng, rows = np.random.default_rng(1000 + body), _FITTED_ROWS + _JUDGED_ROWS
        feeds = flow.sample_feeds(flow.Body.random(rng), anchors=_ANCHORS, queries=rows, seed=rng)
        anchors, queries = session.partition(feeds)
        seen = {name: x[:, :_FITTED_ROWS] for name, x in queries.items()}
        unseen = {name: x[:, _FITTED_ROWS:] for name, x in queries.items()}
        expected = session.query(exact := session.prime(anchors), unseen)
        for method, size in np.ndindex(errors.shape[1:]):
            setting = ortkv.Compression(1 / _SHARES[size], **list(_METHODS.values())[method])
            start = time.perf_counter()
            small = session.compress(exact, setting, sample=seen)
            seconds[body, method, size] = time.perf_counter() - start
            errors[body, method, size] = _worst(session.query(small, unseen), expected)
    lines = zip(_METHODS, errors.max(0), seconds.mean(0), strict=True)
    header = ["kept", *(f"1/{share}" for share in _SHARES), f"seconds for 1/{_SHARES[-1]}"]
    print(table(header, [[n, *(f"{e:.2%}" for e in es), f"{s[-1]:.1f}"] for n, es, s in lines]))


def run(bundle: Path, options: argparse.Namespace) -> None:
    """Whole commands in turns, from start to exit. Queries come sorted, as a mesh's do."""
    feeds = flow.sample_feeds(flow.Body(), anchors=options.anchors, queries=options.queries // 2)
    feeds |= {name: feeds[name][:, feeds[name][0, :, 0].argsort()] for name in flow.QUERIES}
    inputs, exact, lossy = (bundle.with_name(f"{name}.npz") for name in ("in", "exact", "lossy"))
    np.savez(inputs, **feeds)
    rows = []
    for seed in range(options.rounds):
        slow = _seconds("run", bundle, inputs, "-o", exact)
        budget = "--max-error", options.max_error, "--seed", seed
        fast = _seconds("run", bundle, inputs, "-o", lossy, *budget)
        with zipfile.ZipFile(lossy) as archive:
            note = json.loads(archive.comment or "{}")
        audited = (max(note.get(key, {"": 0}).values()) for key in ("errors", "bounds"))
        errors = [_worst(dict(np.load(lossy)), dict(np.load(exact))), *audited]
        keep = (note.get("compression") or {}).get("keep", 1)
        times = [f"{x:.1f}" for x in (slow, fast, slow / fast)]
        rows.append(
            [*times, keep, note.get("precision") or "float32", *map("{:.2%}".format, errors)]
        )
    header = ["exact, s", "audited, s", "speed-up", "kept", "arithmetic"]
    print(table([*header, "error over all rows", "audit", "its bound"], rows))


def _worst(found: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> float:
    return max(relative_error(found[name], value) for name, value in expected.items())


def _seconds(*arguments: object) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "ortkv", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = {"fitted": fitted, "run": run}
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--flow", type=Path, default=flow.MODEL, help="another trained flow model")
    parser.add_argument("--anchors", type=int, default=16384, help="for each domain, in `run`")
    parser.add_argument("--queries", type=int, default=600_000, help="in all, in `run`")
    parser.add_argument("--max-error", type=float, default=0.005)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder, "bundle")
        ortkv.optimize(options.flow, query=flow.QUERIES, check=False).save(bundle)
        for name in options.parts:
            parts[name](bundle, options)
    print(processor())


if __name__ == "__main__":
    main()
