"""A product with one of many matrices for each row: gathered, grouped by expert, and compiled.

python -m tools.bench.experts [--experts 32] [--width 1024]
"""

import argparse
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

import ortkv
from ortkv_models.export.experts import group_by_expert
from tools.graphs.build import parse, random_weights
from tools.measure import best_seconds, table


def gathering(experts: int, width: int) -> onnx.ModelProto:
    """Its weights fit 16 bits, as a checkpoint's do."""
    weights = random_weights(router=(width, experts), matrices=(experts, width, width))
    weights["matrices"] = weights["matrices"].astype(np.float16).astype(np.float32)
    text = f"""g (float[R, {width}] x) => (float[R, 1, {width}] y) {{
        gates = MatMul(x, router)  chosen = ArgMax<axis=1, keepdims=0>(gates)
        picked = Gather(matrices, chosen)  rows = Unsqueeze(x, one)  y = MatMul(rows, picked)
    }}"""
    return onnx.shape_inference.infer_shapes(parse(text, weights, stock={"one": [1]}))


def grouped(proto: onnx.ModelProto) -> onnx.ModelProto:
    model = ir.from_proto(proto)
    group_by_expert(model.graph)
    ir.passes.Sequential(RemoveUnusedNodesPass(), NameFixPass())(model)
    return ir.to_proto(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=32)
    parser.add_argument("--width", type=int, default=1024)
    args, options = parser.parse_args(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    models = [first := gathering(args.experts, args.width), grouped(first)]
    plain = [onnxruntime.InferenceSession(m.SerializeToString(), options) for m in models]
    session = ortkv.Session(ortkv.optimize(models[1], query=["x"], check=False), threads=1)
    cache, lines = session.prime({}), []
    for rows in (4, 128):
        feeds = {"x": np.random.default_rng(0).normal(size=(rows, args.width)).astype(np.float32)}
        jobs = [partial(each.run, None, feeds) for each in plain]
        jobs.append(partial(session.query, cache, feeds))
        np.testing.assert_allclose(jobs[2]()["y"], jobs[0]()[0], atol=1e-3)
        gathered, *others = best_seconds(jobs, rounds=5)
        lines.append([rows, f"{1e3 * gathered:.1f}", *(f"{gathered / s:.1f}x" for s in others)])
    print(table(["rows", "gathered, ms", "grouped", "grouped and compiled"], lines))


if __name__ == "__main__":
    main()
