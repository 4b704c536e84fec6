"""Small graphs in ONNX's text syntax, and a bundle held against its original in ONNX Runtime."""

import re

import numpy as np
import onnx

import ortkv
from tools.graphs.build import parse
from tools.graphs.oracle import assert_close, original, random_feeds

WIDTH = 8
INPUTS = "float[1,A,8] a, float[1,Q,8] q"
JOIN = "x = Concat<axis=1>(a, q)\n h = MatMul(x, w0)\n"
# The queries attend to the anchors, whose keys and values are worth caching.
CROSS = """
    k = MatMul(a, w0)  v = MatMul(a, w1)  kt = Transpose<perm=[0,2,1]>(k)
    s = MatMul(q, kt)  p = Softmax<axis=-1>(s)  y = MatMul(p, v)
"""
LENGTHS = [(5, 3), (4, 4), (2, 7), (6, 1), (1, 2)]


def graph(body, inputs=INPUTS, outputs="float[] y", opset=18, ir=10, functions="", **weights):
    """`w0`, `w1`... are square weights, `b0`... biases, `i3` is [3], `m1` is [-1] and `s3` is 3."""
    for kind, digits in sorted(set(re.findall(r"\b([wbims])(\d+)\b", body))):
        rng, number = np.random.default_rng([ord(kind), int(digits)]), int(digits)
        stock = {
            "w": rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)).astype("f4"),
            "b": rng.normal(0, 1, WIDTH).astype("f4"),
            "i": [number],
            "m": [-number],
            "s": number,
        }
        weights.setdefault(kind + digits, stock[kind])
    return parse(
        f"g ({inputs}) => ({outputs}) {{ {body} }}{functions}", weights, opset=opset, ir=ir
    )


def joined(middle, **options):
    """A projection of anchors and queries together into `h`, then `middle`, which makes `m`."""
    return graph(f"{JOIN} {middle}\n y = MatMul(m, w1)", **options)


class Compiled:
    """A bundle made with the self-check off, so that only the passes are trusted."""

    def __init__(self, model, path=None, custom_ops=(), optimize=False, **roles):
        if not {"query", "split", "grow"} & set(roles):
            roles["query"] = ["q"]
        self.model, self.original = model, original(model, custom_ops, optimize)
        self.bundle = ortkv.optimize(path or model, check=False, custom_ops=custom_ops, **roles)
        self.session = ortkv.Session(self.bundle, threads=1, custom_ops=custom_ops)
        self.manifest = self.bundle.manifest
        self.report = self.manifest.report

    @property
    def saved(self):
        """The share of the matrix work that a call no longer does, at 1024 rows a side."""
        flops = self.report["flops"]
        return 1 - flops["query"] / flops["original"]

    @property
    def stops(self):
        return [stop["op"] for stop in self.report["stops"]]

    def graph(self, name):
        return onnx.load(self.bundle.folder / f"{name}.onnx", load_external_data=False)

    def operators(self, name):
        return [node.op_type for node in self.graph(name).graph.node]

    def check(self, feeds, anchors=None, tolerance=None):
        """Exact from the cache, with no fallback: whole, and in chunks if they are allowed."""
        expected, before = self.original.run(None, feeds), self.session.fallbacks
        for chunk in (
            (None, 1, 2) if self.manifest.chunking.exact or self.manifest.passes else (None,)
        ):
            actual = self.session.run(None, feeds, anchors=anchors, chunk=chunk)
            assert_close(actual, expected, tolerance)
        assert self.session.fallbacks == before
        return self

    def check_lengths(self, lengths=LENGTHS, tolerance=None):
        for anchors, queries in lengths:
            self.check(random_feeds(self.model, A=anchors, Q=queries, B=2), tolerance=tolerance)
        return self

    def check_or_guard(self, feeds, anchors=None):
        """`run` is always right. Returns whether `query` refused."""
        actual = self.session.run(None, feeds, anchors=anchors)
        assert_close(actual, self.original.run(None, feeds))
        primed, queried = self.session.partition(feeds, anchors)
        try:
            self.session.query(self.session.prime(primed), queried)
        except ortkv.GuardError:
            return True
        return False

    def check_steps(self, feeds, sizes):
        """Steps along axis 1 of every input give the rows of the whole sequence."""
        expected, cache, start = self.original.run(None, feeds)[0], self.session.prime({}), 0
        for size in sizes:
            rows = slice(start, start := start + size)
            step = self.session.step(cache, {name: x[:, rows] for name, x in feeds.items()})
            assert_close(step["y"], expected[:, rows])
        return self


def in_float16(model):
    """The same graph with float16 wherever it had float32."""
    graph, (wide, half) = model.graph, (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == wide:
            value = onnx.numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(value, tensor.name))
    for attribute in attributes:
        if (attribute.name, attribute.i) == ("to", wide):
            attribute.i = half
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == wide:
            value.type.tensor_type.elem_type = half
    return model
