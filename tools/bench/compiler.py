"""Measure how the compiler's CPU time and memory grow with a model's nodes and with its weights.

    python -m tools.bench.compiler --nodes 1000 10000 100000
    python -m tools.bench.compiler --gigabytes 2.5

Each model is compiled in a fresh process, with the self-check off.
"""

import argparse
import importlib
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

import ortkv
from tools.graphs.build import parse
from tools.measure import peak_bytes

# A transformer block over joined anchors and queries, which attend to the anchors.
BLOCK = """
    n# = LayerNormalization(x#, gain)
    q# = MatMul(n#, wq#)  k# = MatMul(n#, wk#)  v# = MatMul(n#, wv#)
    ka# = Slice(k#, zero, anchors, one)  va# = Slice(v#, zero, anchors, one)
    kt# = Transpose<perm=[0,2,1]>(ka#)  s# = MatMul(q#, kt#)  t# = Mul(s#, scale)
    p# = Softmax<axis=-1>(t#)  o# = MatMul(p#, va#)  r# = Add(x#, o#)
    m# = LayerNormalization(r#, gain)  u# = MatMul(m#, wu#)  g# = Relu(u#)  x+ = Add(r#, g#)
"""
NODES, WEIGHTS = BLOCK.count(" = "), ("wq", "wk", "wv", "wu")


def write_model(path: Path, blocks: int, width: int) -> None:
    body = "".join(BLOCK.replace("#", str(i)).replace("+", str(i + 1)) for i in range(blocks))
    text = f"""
        stack (float[1,A,{width}] a, float[1,Q,{width}] q) => (float[1,?,{width}] x{blocks})
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, float scale = {{{width**-0.5}}}>
        {{ x0 = Concat<axis=1>(a, q)  anchors = Shape<start=1, end=2>(a)  {body} }}"""
    model = parse(text, {"gain": np.ones(width, "f4")}, opset=18)
    rng = np.random.default_rng(0)
    with path.with_suffix(".data").open("wb") as file:
        for name in (f"{stem}{index}" for index in range(blocks) for stem in WEIGHTS):
            tensor = model.graph.initializer.add(name=name, dims=(width, width))
            tensor.data_type, tensor.data_location = TensorProto.FLOAT, TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=path.with_suffix(".data").name)
            tensor.external_data.add(key="offset", value=str(file.tell()))
            file.write((rng.random((width, width), "f4") - 0.5) * np.float32(width**-0.5))
    path.write_bytes(model.SerializeToString())


def compile_once(path: Path) -> str:
    importlib.import_module("ortkv_passes")  # So that importing it is not measured.
    before, start = peak_bytes() / 1e6, time.process_time()
    flops = ortkv.optimize(path, query=["q"], check=False).manifest.report["flops"]
    seconds, peak = time.process_time() - start, peak_bytes() / 1e6
    return (
        f"{seconds:.1f} s of CPU, peak {peak:.0f} MB ({peak - before:.0f} MB above the imports), "
        f"{1 - flops['query'] / flops['original']:.0%} of the matrix work saved"
    )


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(blocks: int, width: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        in_fresh_process(write_model, path, blocks, width)
        size = path.with_suffix(".data").stat().st_size / 1e6
        result = in_fresh_process(compile_once, path)
    print(f"{2 + blocks * NODES:,} nodes, {size:,.1f} MB of weights: {result}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, nargs="*", default=[])
    parser.add_argument("--gigabytes", type=float, nargs="*", default=[])
    args = parser.parse_args()
    if not args.nodes and not args.gigabytes:
        parser.error("give --nodes or --gigabytes")
    for nodes in args.nodes:
        measure(-(-nodes // NODES), 8)
    for gigabytes in args.gigabytes:
        measure(int(np.ceil(gigabytes * 1e9 / (len(WEIGHTS) * 4 * 2048**2))), 2048)


if __name__ == "__main__":
    main()
