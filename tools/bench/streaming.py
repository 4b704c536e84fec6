"""Show that `ortkv run` streams: its memory and rate at 2 and at 20 million queries.

python -m tools.bench.streaming [--queries N ...] [--folder DIR]

Prints the table of docs/files.md. Exits with 1 if the memory differs by more than 10%, or if an
output is wrong. Needs Linux or macOS, and about 0.8 GB of disk.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

from tools.measure import peak_bytes, table

ORTKV = [sys.executable, "-m", "ortkv"]
ANCHORS, WIDTH, BLOCK = 256, 32, 1_000_000
MODEL = """
attend (float[1, A, 3] anchors, float[1, Q, 3] points) => (float[1, Q, 3] field) {
    keys = MatMul(anchors, to_keys)
    values = MatMul(anchors, to_values)
    queries = MatMul(points, to_queries)
    columns = Transpose<perm=[0, 2, 1]>(keys)
    scores = MatMul(queries, columns)
    weights = Softmax(scores)
    mixed = MatMul(weights, values)
    hidden = Tanh(mixed)
    field = MatMul(hidden, to_field)
}"""


def write_inputs(folder: Path, counts: list[int]) -> None:
    import numpy as np
    import onnx

    from tools.graphs.build import parse, random_weights

    lifts = dict.fromkeys(("to_keys", "to_values", "to_queries"), (3, WIDTH))
    onnx.save(parse(MODEL, random_weights(1, **lifts, to_field=(WIDTH, 3))), folder / "model.onnx")
    rng = np.random.default_rng(0)
    np.save(folder / "anchors.npy", rng.random((1, ANCHORS, 3), np.float32))
    for count in counts:
        points = np.lib.format.open_memmap(folder / f"{count}.npy", "w+", np.float32, (count, 3))
        for start in range(0, count, BLOCK):
            rng.random(dtype=np.float32, out=points[start : start + BLOCK])


def largest_error(folder: Path, count: int) -> float:
    import numpy as np

    from tools.graphs.oracle import original, relative_error

    rows = np.linspace(0, count - 1, 5000).astype(int)
    points = np.load(folder / f"{count}.npy", mmap_mode="r")[None, rows]
    feeds = {"anchors": np.load(folder / "anchors.npy"), "points": points}
    (expected,) = original(folder / "model.onnx").run(None, feeds)
    return relative_error(np.load(folder / "field.npy", mmap_mode="r")[:, rows], expected)


def measure(folder: Path, count: int) -> tuple[float, float]:
    """Seconds, and peak resident megabytes, which include the pages of mapped files."""
    command = [*ORTKV, "run", "bundle", "anchors.npy", f"points={count}.npy", "-o", "field.npy"]
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("ortkv run failed")
    return time.perf_counter() - start, peak_bytes(usage) / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, nargs="+", default=[2_000_000, 20_000_000])
    parser.add_argument("--folder", help="where to put the temporary files")
    arguments = parser.parse_args()
    # A child's peak memory starts at its parent's, so the arrays stay out of this process.
    with (
        tempfile.TemporaryDirectory(dir=arguments.folder) as name,
        get_context("spawn").Pool(1) as worker,
    ):
        folder = Path(name)
        worker.apply(write_inputs, (folder, [1, *arguments.queries]))
        command = [*ORTKV, "optimize", "model.onnx", "-o", "bundle", "--query", "points"]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        start_up = min(measure(folder, 1)[0] for _ in range(3))
        rows, peaks, errors = [], [], []
        for count in arguments.queries:
            seconds, peak = measure(folder, count)
            peaks.append(peak)
            errors.append(worker.apply(largest_error, (folder, count)))
            rate = count / (seconds - start_up) / 1e6
            rows.append(f"{count:,} {peak:.0f} {seconds:.1f} {rate:.2f} {errors[-1]:.0e}".split())
    header = ["queries", "peak resident MB", "seconds", "million queries a second", "error"]
    print(table(header, rows))
    print(f"\nThe rate leaves out {start_up:.2f} s of start-up.")
    return int(max(peaks) > 1.1 * min(peaks) or max(errors) > 1e-4)


if __name__ == "__main__":
    sys.exit(main())
