"""Time and memory of a model whose points meet through sums, in passes and unchunked.

python -m tools.bench.passes [--model MODEL.onnx] [--points N ...] [--unchunked-up-to N]

Every input of the model is `[1, points, features]`. Prints the table of docs/passes.md.
"""

import argparse
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

from tools.measure import peak_bytes, table

WAYS, ROUNDS = ("unchunked", "query", "run"), 3


def prepare(folder: Path, model: str | None, counts: list[int]) -> None:
    import numpy as np
    import onnx

    import ortkv
    from tools.graphs.examples import slice_mixer

    onnx.save(proto := onnx.load(model) if model else slice_mixer(), folder / "model.onnx")
    widths = {x.name: x.type.tensor_type.shape.dim[-1].dim_value for x in proto.graph.input}
    ortkv.optimize(proto, query=list(widths)).save(folder / "bundle")
    for count in counts:
        (folder / str(count)).mkdir()
        for seed, (name, width) in enumerate(widths.items()):
            points = np.random.default_rng(seed).uniform(-1, 1, (1, count, width))
            np.save(folder / str(count) / name, points.astype(np.float32))


def measure(folder: Path, count: int, way: str) -> tuple[float, int]:
    """In a fresh process. `run` includes loading the bundle and writing the result."""
    import numpy as np
    import onnxruntime

    import ortkv
    from ortkv._cli import main

    inputs, result = folder / str(count), folder / f"{way}.npy"
    if way == "run":
        start = time.perf_counter()
        assert main(["run", str(folder / "bundle"), str(inputs), "-o", str(result)]) == 0
        return time.perf_counter() - start, peak_bytes()
    feeds = {file.stem: np.load(file) for file in inputs.iterdir()}
    session = ortkv.Session(folder / "bundle") if way == "query" else None
    session = session or onnxruntime.InferenceSession(
        folder / "model.onnx", None, ["CPUExecutionProvider"]
    )
    start = time.perf_counter()
    (field,) = session.run(None, feeds)
    seconds = time.perf_counter() - start
    np.save(result, field)
    return seconds, peak_bytes()


def difference(folder: Path) -> float:
    import numpy as np

    from tools.graphs.oracle import relative_error

    return max(
        relative_error(*(np.load(folder / f"{n}.npy") for n in (way, WAYS[0]))) for way in WAYS
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--points", type=int, nargs="+", default=[125_000, 500_000, 2_000_000])
    parser.add_argument("--unchunked-up-to", type=int, default=2_000_000)
    arguments, rows = parser.parse_args(), []
    # A child's peak memory starts at its parent's, so the arrays stay out of this process.
    with (
        tempfile.TemporaryDirectory() as name,
        get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        pool.apply(prepare, (folder := Path(name), arguments.model, arguments.points))
        for count in arguments.points:
            ways = WAYS[count > arguments.unchunked_up_to :]
            runs = [
                {way: pool.apply(measure, (folder, count, way)) for way in ways}
                for _ in range(ROUNDS)
            ]
            best = {way: min(run[way] for run in runs) for way in ways}
            cells = [
                f"{best[w][0]:.2f} s, {best[w][1] / 1e6:.0f} MB" if w in best else "" for w in WAYS
            ]
            error = f"{pool.apply(difference, (folder,)):.0e}" if ways == WAYS else ""
            rows.append([f"{count:,}", *cells, error])
    print(table(["points", "ONNX Runtime", "`Session.run`", "`ortkv run`", "difference"], rows))


if __name__ == "__main__":
    main()
