"""Small graphs in ONNX's text syntax, and a bundle held against its original in ONNX Runtime."""

import re

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import ortkv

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
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1, "ai.onnx.ml": 3'
    model = onnx.parser.parse_model(
        f"<ir_version: {ir}, opset_import: [{imports}]> g ({inputs}) => ({outputs}) {{ {body} }}"
        + functions
    )
    used = [o for o in model.opset_import if not o.domain or f"{o.domain}." in body + functions]
    model.ClearField("opset_import")
    model.opset_import.extend(used)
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
    for name, value in weights.items():
        array = np.asarray(value, "f4" if isinstance(value, float) else None)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def joined(middle, **options):
    """A projection of anchors and queries together into `h`, then `middle`, which makes `m`."""
    return graph(f"{JOIN} {middle}\n y = MatMul(m, w1)", **options)


def original(model, libraries=(), optimize=False):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for library in libraries:
        options.register_custom_ops_library(str(library))
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"])


def random_feeds(model, seed=0, **lengths):
    rng, feeds = np.random.default_rng([seed, *lengths.values()]), {}
    stored = {tensor.name for tensor in model.graph.initializer}
    for value in (value for value in model.graph.input if value.name not in stored):
        kind = value.type.tensor_type
        shape = [dim.dim_value or lengths[dim.dim_param] for dim in kind.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        array = rng.integers(1, 8, shape) if dtype.kind in "iu" else rng.normal(size=shape)
        feeds[value.name] = np.asarray(array).astype(dtype)
    return feeds


def assert_close(actual, expected, tolerance=None):
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, tolerance)
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = tolerance or (1e-2 if expected.dtype == np.float16 else 1e-4)
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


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
        for chunk in (None, 1, 2) if self.manifest.chunking.exact else (None,):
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
