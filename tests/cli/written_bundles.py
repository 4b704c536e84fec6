"""Models with bundles written by hand, so that a test can put a known fault in one."""

import numpy as np
import onnx

import ortkv
from ortkv._bundle.folder import seal
from ortkv_format.codec import parse_manifest
from tools.graphs.build import parse

FILES = {f"{name}.onnx": {"bytes": 0, "sha256": ""} for name in ("prime", "query", "whole")}
UNSEALED = {"format": 1, "fingerprint": "", "files": FILES}


def write(folder, original, prime, query, **manifest):
    """Returns the bundle and the original's path."""
    (folder / "bundle").mkdir(parents=True)
    onnx.save(parse(original), folder / "model.onnx")
    graphs = {"whole": original, "prime": prime, "query": query}
    for name, text in graphs.items():
        onnx.save(parse(text), folder / "bundle" / f"{name}.onnx")
    defaults = {"target": "portable", "mode": "query", "chunking": {"exact": True}}
    manifest = {**defaults, "graphs": {name: f"{name}.onnx" for name in graphs}, **manifest}
    return seal(
        ortkv.Bundle, folder / "bundle", parse_manifest(UNSEALED | manifest)
    ), folder / "model.onnx"


def entry(name, role, shape, dtype="float32", **more):
    sides = {"prime_shape": shape} if role == "anchor" else {"query_shape": shape}
    rows = {} if role == "anchor" else {"axis": 1, "group": 0}
    return {"name": name, "dtype": dtype, "shape": shape, "role": role, **sides, **rows, **more}


def part(name, group=0):
    return {"graph": "query", "name": name, "group": group, "axis": 1}


def output(name, *parts, **more):
    axis = 1 if len(parts) > 1 else None
    parts = list(parts) or [part(name)]
    return {"name": name, "dtype": "float32", "shape": None, "parts": parts, "axis": axis, **more}


_MEAN = """g (float[1, A, 3] anchors) => (float[1, 1, 3] centre) <int64[1] one = {1}> {
    centre = ReduceMean(anchors, one)
}"""
_CENTRE = [{"name": "centre", "dtype": "float32", "shape": [1, 1, 3]}]


def centred(folder, original="y = Identity(d)", compiled=None, rows="Q", guard=False, **manifest):
    """y is a function of d, the queries less the anchors' mean. The guard is that d < 50."""
    constants = "<int64[1] one = {1}, float limit = {50}, float small = {0.001}>"
    return write(
        folder,
        f"""g (float[1, A, 3] anchors, float[1, {rows}, 3] x) => (float[1, {rows}, 3] y)
            {constants} {{
            centre = ReduceMean(anchors, one)
            d = Sub(x, centre)
            {original}
        }}""",
        _MEAN,
        f"""g (float[1, 1, 3] centre, float[1, Q, 3] x) => (float[1, Q, 3] y, bool fine)
            {constants} {{
            d = Sub(x, centre)
            largest = ReduceMax<keepdims=0>(d)
            fine = Less(largest, limit)
            {compiled or original}
        }}""",
        **{
            "inputs": [
                entry("anchors", "anchor", [1, "A", 3]),
                entry("x", "query", [1, rows, 3], query_shape=[1, "Q", 3]),
            ],
            "cache": _CENTRE,
            "outputs": [output("y")],
            "guards": [{"name": "fine", "node": "largest", "assumes": "d is small"}] * guard,
            **manifest,
        },
    )


def two_domains(folder):
    """`field` joins anchor, surface and volume rows; `pressure` and `velocity` have one each."""
    body = """
        near = Sub(surface, centre)
        pressure = ReduceSum(near, two)
        velocity = Mul(volume, centre)
    """
    constants = "<int64[1] one = {1}, int64[1] two = {2}>"
    queries = "float[1, S, 3] surface, float[1, V, 3] volume"
    results = "float[1, S, 1] pressure, float[1, V, 3] velocity"
    return write(
        folder,
        f"""g (float[1, A, 3] anchors, {queries}) => ({results}, float[1, N, 3] field)
            {constants} {{
            centre = ReduceMean(anchors, one)
            {body}
            head = Neg(anchors)
            field = Concat<axis=1>(head, near, velocity)
        }}""",
        """g (float[1, A, 3] anchors) => (float[1, 1, 3] centre, float[1, A, 3] head)
            <int64[1] one = {1}> {
            centre = ReduceMean(anchors, one)
            head = Neg(anchors)
        }""",
        f"g (float[1, 1, 3] centre, {queries}) => ({results}, float[1, S, 3] near) {constants} "
        f"{{ {body} }}",
        inputs=[
            entry("anchors", "anchor", [1, "A", 3]),
            entry("surface", "query", [1, "S", 3]),
            entry("volume", "query", [1, "V", 3], group=1),
        ],
        cache=_CENTRE,
        outputs=[
            output("pressure"),
            output("velocity", part("velocity", 1)),
            output("field", {"graph": "prime", "name": "head"}, part("near"), part("velocity", 1)),
        ],
    )


def two_domain_feeds(surface=5, volume=11, seed=0):
    rng = np.random.default_rng(seed)
    lengths = {"anchors": 9, "surface": surface, "volume": volume}
    return {name: rng.random((1, n, 3), np.float32) for name, n in lengths.items()}


def two_domain_outputs(feeds):
    centre = feeds["anchors"].mean(1, keepdims=True)
    near, velocity = feeds["surface"] - centre, feeds["volume"] * centre
    field = np.concatenate([-feeds["anchors"], near, velocity], 1)
    return {"pressure": near.sum(2, keepdims=True), "velocity": velocity, "field": field}


def running_sum(folder, before="ReduceSum(old, one)", kept="Mul(x, weight)"):
    """y sums the real rows so far. In the original, a padding row sees the whole sequence."""
    constants = "<int64[1] zero = {0}, int64[1] one = {1}, int64 axis = {1}>"
    grow = {"prime_shape": ["B", "T"], "query_shape": ["B", "N"]}
    return write(
        folder,
        f"""g (float[B, T] x, int64[B, T] mask) => (float[B, T] y) {constants} {{
            weight = Cast<to=1>(mask)
            real = Cast<to=9>(mask)
            kept = Mul(x, weight)
            running = CumSum(kept, axis)
            everything = ReduceSum(x, one)
            y = Where(real, running, everything)
        }}""",
        """g () => (float[1, 0] past) <int64[2] shape = {1, 0}> {
            past = ConstantOfShape(shape)
        }""",
        f"""g (float[B, C] past, float[B, N] x, int64[B, N] mask, int64 length)
            => (float[B, N] y, float[B, N] kept) {constants} {{
            weight = Cast<to=1>(mask)
            kept = {kept}
            end = Unsqueeze(length, zero)
            old = Slice(past, zero, end, one)
            before = {before}
            running = CumSum(kept, axis)
            y = Add(before, running)
        }}""",
        mode="grow",
        chunking={"exact": False, "reason": "rows are summed"},
        inputs=[
            entry("x", "grow", ["B", "T"], **grow),
            entry("mask", "grow", ["B", "T"], "int64", **grow),
        ],
        cache=[
            {
                "name": "past",
                "dtype": "float32",
                "shape": ["B", None],
                "grows": {"axis": 1, "rows": "kept"},
            }
        ],
        outputs=[output("y") | {"axis": 1}],
        controls={"length": "length"},
    )


def folded_steps(folder, layout, step_order="[0, 1]"):
    """y is x as one axis, sequence after sequence. `step_order` can make a step fold it wrongly."""
    flat, grow = "<int64[1] flat = {-1}>", {"prime_shape": ["B", "T"], "query_shape": ["B", "N"]}
    past = {"name": "past", "shape": ["B", None], "grows": {"axis": 1, "rows": "new"}}
    return write(
        folder,
        f"g (float[B, T] x) => (float[R] y) {flat} {{ y = Reshape(x, flat) }}",
        "g () => (float[1, 0] past) <int64[2] shape = {1, 0}> { past = ConstantOfShape(shape) }",
        f"""g (float[B, C] past, float[B, N] x, int64 length) => (float[R] y, float[B, N] new)
            {flat} {{
            new = Identity(x)
            ordered = Transpose<perm={step_order}>(x)
            y = Reshape(ordered, flat)
        }}""",
        format=2,
        chunking={"exact": False},
        inputs=[entry("x", "grow", ["B", "T"], **grow)],
        cache=[past | {"update": "append", "encoding": {"dtype": "float32"}}],
        outputs=[output("y", {"graph": "query", "name": "y"}, layout=layout)],
        controls={"length": "length"},
    )
