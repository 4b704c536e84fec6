"""The bundles that every runtime is tested on, with calls and the original graph's answers."""

import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from compression import attention_models

import ortkv
from ortkv import Compression, TwinKV
from ortkv._apps.demo import flow
from tools.graphs.build import parse

TOLERANCE = 1e-4
_WRITTEN = {
    "field": (
        """g (float[B, A, 4] anchors, float[B, Q, 4] points, float[B, R, 4] probes)
            => (float[B, N, 4] joined, float[B, R, 4] probed, float[B, 1, 4] mean)
            <int64[1] one = {1}> {
            keys = MatMul(anchors, w)
            turned = Transpose<perm=[0, 2, 1]>(keys)
            tokens = Concat<axis=1>(anchors, points)
            scores = MatMul(tokens, turned)
            shares = Softmax<axis=-1>(scores)
            joined = MatMul(shares, anchors)
            mean = ReduceMean(keys, one)
            probed = Mul(probes, mean)
        }""",
        {"query": ["points", "probes"]},
        {"anchors": (2, 5, 4), "points": (2, 11, 4), "probes": (2, 4, 4)},
    ),
    # Every row is halved if any is huge, which needs a guard.
    "guarded": (
        """g (float[N, 4] rows, float[A, 4] labels) => (float[N, 4] y)
            <int64[1] zero = {0}, float limit = {1000}, float half = {0.5}, float one = {1}> {
            largest = ReduceMax<keepdims=0>(rows)
            huge = Greater(largest, limit)
            factor = Where(huge, half, one)
            scaled = Mul(rows, factor)
            lifted = MatMul(scaled, w)
            hidden = Tanh(lifted)
            count = Shape<start=0, end=1>(labels)
            known = Slice(hidden, zero, count, zero)
            turned = Transpose(known)
            scores = MatMul(hidden, turned)
            shares = Softmax<axis=-1>(scores)
            y = MatMul(shares, labels)
        }""",
        {"split": {"rows": 0}},
        {"rows": (15, 4), "labels": (6, 4)},
    ),
    "coupled": (
        """g (float[A, 4] anchors, float[Q, 4] points) => (float[Q, A] y) <int64 rows = {0}> {
            keys = MatMul(anchors, w)
            turned = Transpose(keys)
            scores = MatMul(points, turned)
            y = CumSum(scores, rows)
        }""",
        {"query": ["points"]},
        {"anchors": (5, 4), "points": (7, 4)},
    ),
    "causal": (
        """g (float[B, T, 4] x) => (float[B, T, 4] y)
            <int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] second = {1},
             float never = {-inf}> {
            shape = Shape(x)
            length = Gather(shape, one)
            positions = Range(zero, length, one)
            columns = Unsqueeze(positions, first)
            lines = Unsqueeze(positions, second)
            visible = LessOrEqual(columns, lines)
            keys = MatMul(x, w)
            values = Tanh(x)
            turned = Transpose<perm=[0, 2, 1]>(keys)
            scores = MatMul(x, turned)
            masked = Where(visible, scores, never)
            shares = Softmax<axis=-1>(masked)
            y = MatMul(shares, values)
        }""",
        {"grow": {"x": 1}},
        {"x": (2, 9, 4)},
    ),
    # A recurrence's state beside the keys and values that grow.
    "hybrid": (
        """g (float[B, T, 4] x) => (float[B, T, 4] y)
            <int64 one = {1}, int64[1] width = {4}, float never = {-inf}> {
            batch = Shape<end=1>(x)
            size = Concat<axis=0>(batch, width)
            zeros = ConstantOfShape(size)
            last, h = Scan(zeros, x) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1],
                body = turn (float[B, 4] s, float[B, 4] row) => (float[B, 4] n, float[B, 4] out) {
                    mixed = MatMul(s, w)  sum = Add(mixed, row)  n = Tanh(sum)  out = Neg(n) }>
            turned = Transpose<perm=[0, 2, 1]>(h)
            scores = MatMul(x, turned)
            square = Shape(scores)
            hidden = Expand(never, square)
            mask = Trilu(hidden, one)
            masked = Add(scores, mask)
            shares = Softmax<axis=-1>(masked)
            y = MatMul(shares, x)
        }""",
        {"grow": {"x": 1}},
        {"x": (2, 9, 4)},
    ),
}
EXPORTED = ["tabular", "sam", "gpt2", "llama", "mistral", "t5"]
# The graph in tests/compression, and the setting to store.
_LOSSY = {
    "merged": ("masked field", Compression(0.25, repair=TwinKV(0.7))),
    "halved": ("field", Compression(0.5, "uniform", merge=False, float16=True)),
    "in int8": ("field", Compression(int8=True)),
    "evicted": ("decoder", Compression(0.5, "knorm", TwinKV(0.7, window=4, recent=8))),
    "observed": ("decoder", Compression(0.75, "snapkv")),
}
# These run on the compressed graph with every key kept, so the original still gives the answers.
_ALL_KEPT = ["flow, all kept", "mistral, all kept", "t5, all kept"]


def _mark(name):
    return pytest.mark.long if name in ("sam", "llama") else pytest.mark.slow


NAMES = [
    *_WRITTEN,
    *_LOSSY,
    "flow",
    *(pytest.param(name, marks=_mark(name)) for name in [*EXPORTED, *_ALL_KEPT]),
]


@dataclass
class Case:
    bundle: ortkv.Bundle
    anchors: dict
    calls: list
    """The feeds of each query, or of each step."""
    expected: list
    compressed_at: int | None = None
    """The call before which the stored setting is applied, with that call's feeds as the sample."""

    @property
    def grows(self):
        return self.bundle.manifest.mode == "grow"


def case(name, target="portable"):
    return _case(name, target)


@cache
def _case(name, target):
    if name in _LOSSY:
        return _lossy(*_LOSSY[name], target)
    if name in _ALL_KEPT:
        exact = case(name.partition(",")[0], target)
        bundle = exact.bundle.with_compression(Compression(1, "uniform", merge=False))
        return replace(exact, bundle=bundle, compressed_at=int(name.startswith("mistral")))
    with tempfile.TemporaryDirectory() as folder:
        model, roles, feeds = _source(name, Path(folder))
        bundle = ortkv.optimize(model, **roles, sample=feeds, target=target, check=False)
        original = onnxruntime.InferenceSession(model)
    whole = dict(
        zip((o.name for o in original.get_outputs()), original.run(None, feeds), strict=True)
    )
    if bundle.manifest.mode == "grow":
        return _steps(bundle, feeds, whole, roles["grow"])
    anchors, queries = ortkv.Session(bundle).partition(feeds)
    for joined, axis in roles.get("split", {}).items():
        whole = {n: _rows(v, axis, -queries[joined].shape[axis], None) for n, v in whole.items()}
    return Case(bundle, anchors, [queries], [whole])


def assert_agree(actual, expected):
    """Lists of outputs by name, within the tolerance times each output's largest value."""
    for found, wanted in zip(actual, expected, strict=True):
        for name, value in wanted.items():
            assert np.isfinite(value).all() and value.any()
            limit = TOLERANCE * np.abs(value).max()
            np.testing.assert_allclose(found[name], value, 0, limit, err_msg=name, strict=True)


def _lossy(kind, setting, target):
    """The answers are Python's, which tests/compression holds to float64 references."""
    bundle, normal = attention_models.bundle(kind, target), attention_models.normal
    grows = bundle.manifest.mode == "grow"
    if grows:
        x, mask = normal(2, 96, 8), np.int64(np.arange(96) >= [[0], [5]])
        spans = [slice(0, 80), slice(80, 90), slice(90, 91), slice(91, 96)]
        anchors, calls = {}, [{"x": x[:, s].copy(), "mask": mask[:, s].copy()} for s in spans]
    else:
        anchors, calls = {"anchors": normal(2, 60, 8)}, [{"points": normal(2, 9, 8)}]
    if kind == "masked field":
        anchors["bias"] = np.float32(np.arange(60) > [[30], [50]]) * -1e9
    if setting.stored_type:
        # Sums of two weights are the same in every runtime, so they round alike.
        anchors["anchors"] = np.float32(anchors["anchors"].argsort(-1) < 2)
    session = ortkv.Session(bundle.with_compression(setting), threads=1)
    answer = session.step if grows else session.query
    exact = session.prime(anchors)
    expected = [answer(exact, feeds) for feeds in calls[:grows]]
    small = session.compress(exact, "stored", sample=calls[1] if grows else None)
    assert setting.repair is None or small.compression["receipts"]["swaps"] > 0
    expected += [answer(small, feeds) for feeds in calls[grows:]]
    lost = np.abs(session.query(exact, calls[grows])["y"] - expected[grows]["y"]).max()
    assert lost > (100 if setting.evicts else 5) * TOLERANCE, (
        "a runner that skipped compression would pass"
    )
    return Case(session.bundle, anchors, calls, expected, int(grows))


def _source(name, folder):
    if name in _WRITTEN:
        text, roles, shapes = _WRITTEN[name]
        rng = np.random.default_rng(0)
        model = parse(text, {"w": rng.normal(0, 0.5, (4, 4)).astype(np.float32)})
        feeds = {n: rng.standard_normal(shape, np.float32) for n, shape in shapes.items()}
        return model.SerializeToString(), roles, feeds
    if name == "flow":
        feeds = flow.sample_feeds(flow.Body(), anchors=96, queries=20, geometry=80, supernodes=24)
        feeds["surface_queries"] = feeds["surface_queries"][:, :7]
        return flow.MODEL, {"query": flow.QUERIES}, feeds
    exported = _export(name, folder)
    return exported.path, vars(exported.roles), exported.sample


def _export(name, folder):
    from ortkv_models import export_source

    if name == "tabular":
        return export_source(name, folder / "model.onnx")
    from models import hf_zoo

    return hf_zoo.export_to(name, folder)


def _steps(bundle, feeds, whole, growing):
    """A prompt, two single rows and then the rest."""
    total = next(feeds[name].shape[axis] for name, axis in growing.items())
    spans = [(0, total - 5), (total - 5, total - 4), (total - 4, total - 3), (total - 3, total)]
    anchors = {name: value for name, value in feeds.items() if name not in growing}
    calls = [{n: _rows(feeds[n], axis, *span) for n, axis in growing.items()} for span in spans]
    expected = [{n: _rows(value, 1, *span) for n, value in whole.items()} for span in spans]
    return Case(bundle, anchors, calls, expected)


def _rows(array, axis, start, stop):
    return np.ascontiguousarray(array[(slice(None),) * axis + (slice(start, stop),)])
