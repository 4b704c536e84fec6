"""Time `ortkv sweep` against its cases' compute.

python -m tools.bench.sweep [--cases N] [--cells N] [--rounds N]

Prints the table of docs/sweeps.md. The sweep is timed as a whole process, from its start to its
table. The compute is `prime` and `query` on the same arrays, in a session that is already warm.
Exits with 1 if the sweep takes over 1.2 times as long. Needs the extra `mesh`.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pyvista

import ortkv
from tools.graphs.build import parse, random_weights
from tools.measure import best_seconds, processor, table

ANCHORS, LIMIT = 2048, 1.2
BLOCK = """
    k{i} = MatMul(a, key{i})
    v{i} = MatMul(a, value{i})
    q{i} = MatMul(h{i}, query{i})
    t{i} = Transpose<perm=[0, 2, 1]>(k{i})
    s{i} = MatMul(q{i}, t{i})
    p{i} = Softmax(s{i})
    m{i} = MatMul(p{i}, v{i})
    r{i} = Add(h{i}, m{i})
    u{i} = MatMul(r{i}, up{i})
    g{i} = Relu(u{i})
    d{i} = MatMul(g{i}, down{i})
    h{j} = Add(r{i}, d{i})"""


def model(blocks: int, width: int) -> onnx.ModelProto:
    """Blocks of attention to the anchors and a perceptron, as in AB-UPT's decoder."""
    shapes = {"lift": (6, width), "to_pressure": (width, 1), "to_shear": (width, 3)}
    for i in range(blocks):
        shapes |= {f"{name}{i}": (width, width) for name in ("key", "value", "query")}
        shapes |= {f"up{i}": (width, 4 * width), f"down{i}": (4 * width, width)}
    text = f"""g (float[1, A, 6] anchors, float[1, Q, 6] x)
        => (float[1, Q, 1] pressure, float[1, Q, 3] shear) {{
        a = MatMul(anchors, lift)
        h0 = MatMul(x, lift)
        {"".join(BLOCK.format(i=i, j=i + 1) for i in range(blocks))}
        pressure = MatMul(h{blocks}, to_pressure)
        shear = MatMul(h{blocks}, to_shear)
    }}"""
    return parse(text, random_weights(1, **shapes))


def write_designs(folder: Path, cases: int, cells: int) -> list[np.ndarray]:
    """Ellipsoids. Returns each one's centroids and normals."""
    side, rows = round((cells / 2) ** 0.5), []
    folder.mkdir()
    for number in range(cases):
        body = pyvista.Sphere(theta_resolution=side, phi_resolution=side + 2)
        body = pyvista.PolyData(body.points * [1 + number / cases, 1, 1], body.faces)
        body.save(folder / f"design{number}.stl")
        rows.append(np.hstack([body.cell_centers().points, body.cell_normals], dtype="f4")[None])
    return rows


def compute(session: ortkv.Session, cases: list[np.ndarray]) -> None:
    for rows in cases:
        session.query(session.prime({"anchors": rows[:, :ANCHORS]}), {"x": rows})


def sweep(folder: Path, fresh: bool) -> None:
    if fresh:
        shutil.rmtree(folder / "results", ignore_errors=True)
    command = [sys.executable, "-m", "ortkv", "sweep", "bundle", "designs", "-o", "results"]
    command += ["anchors={}:cells,normals", "x={}:cells,normals", f"--draw=anchors={ANCHORS}:area"]
    command += ["--speed=30", "--density=1.2", "--area=0.8"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=6)
    parser.add_argument("--cells", type=int, default=50_000)
    parser.add_argument("--blocks", type=int, default=6)
    parser.add_argument("--width", type=int, default=192)
    parser.add_argument("--rounds", type=int, default=1)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(model(given.blocks, given.width), folder / "model.onnx")
        bundle = ortkv.optimize(folder / "model.onnx", query=["x"], check=False)
        bundle.save(folder / "bundle")
        cases = write_designs(folder / "designs", given.cases, given.cells)
        session = ortkv.Session(bundle)
        compute(session, [cases[0][:, : 2 * ANCHORS]])
        jobs = partial(compute, session, cases), *(partial(sweep, folder, f) for f in (True, False))
        alone, whole, again = best_seconds(jobs, given.rounds)
    header = ["cases", "cells each", "compute, s", "sweep, s", "ratio", "with all done, s"]
    times = [f"{value:.2f}" for value in (alone, whole, whole / alone, again)]
    print(table(header, [[given.cases, f"{cases[0].shape[1]:,}", *times]]))
    print(f"\n{processor()}")
    return int(whole > LIMIT * alone)


if __name__ == "__main__":
    sys.exit(main())
