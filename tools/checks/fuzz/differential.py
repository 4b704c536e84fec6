"""Compile a random graph with the self-check off, and compare its bundle with the original."""

import copy
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper
from onnx.numpy_helper import from_array

import ortkv
from ortkv._runtime.session import passes_of
from ortkv._verify.calls import Calls
from ortkv_format.manifest import RowLayout
from ortkv_format.shapes import evaluate
from tools.checks.fuzz import edges, editing, old_and_wrapped, pooling
from tools.checks.fuzz import random_operators as operators
from tools.checks.fuzz.random_graphs import Axis, Builder, Value, fixed
from tools.graphs import oracle

TOLERANCE = 1e-4
WIDTH = 3
MODES = ("query", "split", "grow")
STEPS = [*operators.ANY, *edges.ANY, *old_and_wrapped.ANY]


@dataclass
class Case:
    model: onnx.ModelProto
    mode: str
    fixed_lengths: dict  # by symbol
    parts: list  # the inputs in the order in which they are joined
    wrapped: dict  # the kind of each input that is a sequence or an optional


def generate(rng, mode, row_wise=False, pooled=False, sliding=False):
    """With `row_wise`, no operator mixes query rows, so everything should be cached.

    With `pooled` too, they meet through sums and in no attention, so they should run in passes.
    With `sliding` too, every mask has a window, so a growing cache should stop growing.
    """
    old = [] if row_wise else [11, 12, 13, *[10] * (mode != "split")]
    b = Builder(rng, rng.choice([*old, 14, 17, 18, 18, 21, 21]), mode != "query")
    b.slides = sliding
    lengths = {"B": rng.randint(1, 3)} if rng.random() < 0.6 else {}
    if mode != "grow" and rng.random() < 0.4:
        lengths |= {symbol: rng.randint(2, 5) for symbol in "AQR"}
    orders = ["aq"] if row_wise else ["aq", "aq", "qa", "aqa", "aqr", "qar"]
    parts = list(rng.choice(orders)) if mode == "query" else ["x"]
    b.pool.append(_start(b, mode, lengths, parts, rng.random() < 0.3))
    for _ in range(rng.randint(1, 12)):
        x = b.pool[-1] if rng.random() < 0.8 else rng.choice(b.pool)
        step = rng.choice(operators.ROW_WISE + operators.ALONG_AXIS if row_wise else STEPS)
        axes = range(x.rank)
        if step in operators.ALONG_AXIS and (row_wise or rng.random() < 0.5):
            axes = [i for i in axes if not x.axes[i].rows]
        if pooled and (rng.random() < 0.4 or (row_wise and step is operators.attend_to_earlier)):
            step, axes = rng.choice(pooling.MEETINGS), [i for i, a in enumerate(x.axes) if a.rows]
        if axes and (y := b.attempt(step, x, rng.choice(axes))) and _entries(y) < 20_000:
            b.pool.append(y)
    outputs = [b.pool[-1], *rng.sample(b.pool, rng.randint(0, 1))]
    if row_wise:
        outputs = [_unfolded(b, x) for x in outputs]
    lists = mode == "query" and not row_wise and b.opset > 10 and rng.random() < 0.1
    return Case(b.model(outputs, lists and rng.choice(b.pool)), mode, lengths, parts, b.wrapped)


def _entries(x):
    return np.prod([axis.size or 12 for axis in x.axes])


def _unfolded(b, x):
    while y := operators.unfold(b, x, 0):
        x = y
    return x


def _start(b, mode, lengths, parts, one_symbol):
    batch = lengths.get("B", "B")
    sizes = {name: lengths.get(name.upper()) for name in "aqr"}
    if mode == "query":
        for name in dict.fromkeys(parts):
            b.input(name, [batch, sizes[name] or ("N" if one_symbol else name.upper()), WIDTH])
        joined, total = b.node("Concat", *parts, axis=1), sizes["a"] and sum(map(sizes.get, parts))
    else:
        joined, total = "x", sizes["a"] and sizes["a"] + sizes["q"]
        b.input("x", [batch, total or "T", WIDTH])
    b.joined = b.measured(joined, 1, "T", total, True)
    if mode == "split":
        b.input("a", [batch, sizes["a"] or "A", 1])
    if mode != "grow" and parts[:2] in (["a", "q"], ["x"]) and len(parts) < 3:
        b.anchors = b.measured("a", 1, "A", sizes["a"], False)
        rest = None if total else b.node("Sub", b.joined.length, b.anchors.length)
        b.queries = Axis("Q", sizes["q"], rest, True)
    if mode == "split":  # the other input's length is the boundary, and the graph shows it
        zero = b.constant([0])
        pads = b.node("Concat", zero, zero, zero, zero, b.length(b.queries), zero, axis=0)
        joined = b.node("Add", joined, b.node("Pad", "a", pads))
    b.batch = fixed(batch) if batch != "B" else b.measured(joined, 0, "B", None, False)
    return Value(joined, (b.batch, b.joined, fixed(WIDTH)))


class Original:
    def __init__(self, model, optimize=False):
        self._session = oracle.original(_raising_on_no_rows(model), optimize=optimize)

    def __call__(self, feeds):
        """None where the graph is not defined at these lengths."""
        try:
            values = _stacked(oracle.answers(self._session, feeds))
        except Exception:
            return None
        return values if all(np.isfinite(x).all() for x in values.values()) else None


def _raising_on_no_rows(model):
    """ONNX Runtime's GRU aborts the process there, so its first row is read before it."""
    model, nodes = copy.deepcopy(model), []
    for node in model.graph.node:
        if node.op_type == "GRU":
            x, name = node.input[0], node.output[0]
            nodes += [
                helper.make_node("Constant", [], [f"{name} 0"], value=from_array(np.zeros(1, int))),
                helper.make_node("Gather", [x, f"{name} 0"], [f"{name} first"]),
                helper.make_node("Shape", [f"{name} first"], [f"{name} shape"]),
                helper.make_node("Expand", [x, f"{name} shape"], [f"{name} rows"]),
            ]
            node.input[0] = f"{name} rows"
        nodes.append(copy.deepcopy(node))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def _stacked(values):
    return {name: np.stack(x) if isinstance(x, list) else x for name, x in values.items()}


def assert_close(found, expected):
    for name, wanted in expected.items():
        value = _stacked(found)[name]
        assert value.shape == wanted.shape, f"{name}: {value.shape} for {wanted.shape}"
        error = np.abs(value - wanted).max(initial=0) / np.abs(wanted).max(initial=1)
        assert error <= TOLERANCE, f"{name} is off by {error}"


def _new_rows(manifest, expected, rows, x):
    """The part of each whole output that the manifest says the last `rows` of x give."""
    symbols = {manifest.inputs[0].query_shape[0]: len(x)}
    wanted = dict(expected)
    for output in manifest.outputs:
        has_old_rows = any(part.anchor_rows for part in output.parts)
        layout = output.layout or RowLayout(output.axis if has_old_rows else None, 1)
        if layout.axis is not None:
            whole, periods = expected[output.name], evaluate(layout.periods, symbols)
            periods = periods or whole.shape[layout.axis] // x.shape[1] or 1
            runs = np.split(whole, periods, layout.axis)
            last = [
                np.split(run, [max(run.shape[layout.axis] - rows, 0)], layout.axis)[1]
                for run in runs
            ]
            wanted[output.name] = np.concatenate(last, layout.axis)
    return wanted


def check(case, rng, target="onnxruntime"):
    """Raises AssertionError on a wrong answer. Returns the manifest and a tally of what was run."""
    tally = Counter()
    roles = {
        "query": {"query": [name for name in "qr" if name in case.parts]},
        "split": {"split": {"x": 1}, "anchors": case.fixed_lengths.get("A")},
        "grow": {"grow": {"x": 1}},
    }[case.mode]
    try:
        original = Original(case.model)
    except Exception:
        return None, Counter(["not a valid graph"])
    try:
        bundle = ortkv.optimize(case.model, check=False, target=target, **roles)
    except ortkv.Error as error:
        for reason in ("not causal", "not supported") if case.mode == "grow" else ():
            if reason in str(error):
                return None, Counter([f"refused as {reason}"])
        if original(_feeds(case, rng)[0]) is None:
            return None, Counter(["not a valid graph"])
        raise
    session = ortkv.Session(bundle, threads=1)
    for _ in range(2):
        feeds, boundary = _feeds(case, rng)
        if (expected := original(feeds)) is None:
            continue
        try:
            if bundle.manifest.stream:
                _check_stream(session, feeds["x"], expected, rng, tally)
            elif case.mode == "grow":
                _check_steps(session, original, feeds["x"], rng, tally)
            else:
                _check_queries(case, bundle.manifest, session, original, feeds, boundary, tally)
        except ortkv.GuardError:
            tally["calls stopped by a guard"] += 1
        except ortkv.Error as error:
            assert "is empty" in str(error) and not bundle.manifest.chunking.exact, error
            tally["calls with no queries refused"] += 1
        if case.mode == "grow":
            editing.check(session, original, feeds, ["x"], 1, rng, tally)
        fallbacks = session.fallbacks
        needs_boundary = case.mode == "split" and bundle.manifest.boundary is None
        values = session.run(None, feeds, **({"anchors": boundary} if needs_boundary else {}))
        if session.fallbacks > fallbacks:  # ONNX Runtime's own fusions may be wrong
            expected = Original(case.model, optimize=True)(feeds) or expected
        assert_close(dict(zip(expected, values, strict=True)), expected)
    return bundle.manifest, tally + Counter(["compiled"])


def _feeds(case, rng):
    sizes = {s: case.fixed_lengths.get(s) or rng.randint(1, 3 if s == "B" else 7) for s in "BAQR"}
    if case.mode != "grow" and "Q" not in case.fixed_lengths and rng.random() < 0.2:
        sizes |= rng.choice([{"A": 1}, {"A": sizes["A"] + 1, "Q": 0}])  # for empty tiles
    numbers = np.random.default_rng(rng.randrange(1000))
    shapes = {name: (sizes[name.upper()], WIDTH) for name in case.parts if name != "x"}
    if case.mode != "query":
        shapes["x"] = (sizes["A"] + sizes["Q"], WIDTH)
    if case.mode == "split":
        shapes["a"] = (sizes["A"], 1)
    draws = {name: numbers.normal(size=(sizes["B"], *shape)) for name, shape in shapes.items()}
    feeds = {name: array.astype(np.float32) for name, array in draws.items()}
    for name, kind in case.wrapped.items():
        items = list(numbers.normal(size=(rng.randint(1, 3), 1)).astype(np.float32))
        if kind == "sequence" or len(items) > 1:
            feeds[name] = items if kind == "sequence" else items[0]
    return feeds, sizes["A"]


def _check_queries(case, manifest, session, original, feeds, boundary, tally):
    queries = {name: array for name, array in feeds.items() if name in "qrx"}
    anchors = {name: array for name, array in feeds.items() if name not in queries}
    if case.mode == "split":
        if manifest.boundary and manifest.boundary.rows:
            boundary = manifest.boundary.rows
        anchors["x"], queries["x"] = np.split(feeds["x"], [boundary], 1)
        if boundary > feeds["x"].shape[1]:
            return
    if manifest.chunking.needs_rows and not all(x.size for x in queries.values()):
        return  # `query` gives no rows for none, and only `run` the original's answer
    cache, expected = session.prime(anchors), original(feeds)
    if case.mode == "split":
        expected = _new_rows(manifest, expected, queries["x"].shape[1], feeds["x"])
    for chunk in (None, 1, 2, 3) if manifest.chunking.exact else (None,):
        assert_close(session.query(cache, queries, chunk), expected)
        tally["chunked calls" if chunk else "whole calls"] += 1
    for rows in (1, 2, 3) if manifest.passes else ():
        with passes_of(session).in_chunks_of(rows):
            assert_close(session.query(cache, queries), expected)
        tally["calls in passes"] += 1


def _check_steps(session, original, x, rng, tally):
    cache, start = session.prime({}), 0
    while start < x.shape[1]:
        stop = min(start + rng.randint(1, 4), x.shape[1])
        if (expected := original({"x": x[:, :stop]})) is None:
            return
        expected = _new_rows(session.manifest, expected, stop - start, x[:, :stop])
        assert_close(session.step(cache, {"x": x[:, start:stop]}), expected)
        tally["steps"] += 1
        if stop > (session.manifest.window or stop):
            cache.state = cache.state.trimmed()
            tally["steps past a window"] += 1
        start = stop


def _check_stream(session, x, expected, rng, tally):
    shortest = session.manifest.stream.shortest
    if shortest and x.shape[1] < shortest["x"]:
        return
    ends = sorted({*rng.choices(range(1, x.shape[1] + 1), k=3), x.shape[1]})
    assert_close(Calls(session, session.manifest, {}).steps({"x": x}, ends), expected)
    tally["steps of streams"] += len(ends)
