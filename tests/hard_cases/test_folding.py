"""What the compiler works out for itself follows ONNX Runtime's rules."""

import itertools

import numpy as np
import pytest
from onnxruntime import GraphOptimizationLevel
from support.graphs import CROSS, Compiled, graph

from tools.graphs.oracle import cpu_session, quiet_options, random_feeds

AFTER_WRAPPING = {
    "Div": "r = Div(big, two)",
    "Mod": "r = Mod(big, seven)",
    "Max": "r = Max(big, two)",
    "Abs": "r = Abs(big)",
    "Greater": "r = Greater(big, two)",
    "Cast": "r = Cast<to=7>(big)",
}


@pytest.mark.parametrize("then", AFTER_WRAPPING)
@pytest.mark.parametrize(
    ("dtype", "product", "factor"),
    [("i4", "Mul(n, n)", 1), ("i4", "Mul(n, factor)", 50_000), ("i8", "Mul(n, factor)", 2**48)],
)
def test_arithmetic_on_lengths_wraps(dtype, product, factor, then):
    body = f"""
        length = Shape<start=1, end=2>(a)  n = CastLike(length, two)  big = {product}
        {AFTER_WRAPPING[then]}  y = Identity(r)  z = Neg(q)
    """
    numbers = {"two": 2, "seven": 7, "factor": factor}
    kind = {"Greater": "bool", "Cast": "int64"}.get(then, {"i4": "int32", "i8": "int64"}[dtype])
    outputs = f"{kind}[] y, float[] z"
    model = graph(body, outputs=outputs, **{k: np.array(x, dtype) for k, x in numbers.items()})
    Compiled(model).check_lengths([(3, 2), (50_000, 2)])


def test_positions_wrap():
    body = """
        shape = Shape(a)  length = Gather(shape, s1)  wide = Range(s0, length, s1)
        at = Cast<to=6>(wide)  near = Add(at, large)  far = Add(near, large)
        later = Greater(far, zero)  y = Cast<to=1>(later)  z = Neg(q)
    """
    numbers = {"large": np.int32(2**30 - 2), "zero": np.int32(0)}
    Compiled(graph(body, outputs="float[] y, float[] z", **numbers)).check_lengths()


def test_a_shape_that_is_worked_out_in_int32_still_splits():
    """As TensorFlow's exports fold their rows."""
    body = """
        x = Concat<axis=1>(a, q)  wide = Shape<end=2>(x)  leading = Cast<to=6>(wide)
        rows = ReduceProd(leading)  pair = Concat<axis=0>(rows, width)  shape = Cast<to=7>(pair)
        flat = Reshape(x, shape)  y = MatMul(flat, w0)
    """
    model = graph(body, "float[B,A,8] a, float[B,Q,8] q", width=np.int32([8]))
    assert Compiled(model).check_lengths().saved > 0.4


@pytest.mark.parametrize("source", ["Shape(a)", "Transpose<perm=[2,1,0]>(a)"])
def test_slices_at_every_kind_of_bound(source):
    ends = [-(2**63), -9, -1, 1, 9, 2**31 - 1, 2**63 - 1]
    bounds = list(itertools.product(ends[:5], ends, [-2, -1, 1]))
    weights = {f"n{i}_{j}": [n] for i, three in enumerate(bounds) for j, n in enumerate(three)}
    body = f"{CROSS}  x = {source}" + "".join(
        f"""  r{i} = Slice(x, n{i}_0, n{i}_1, i0, n{i}_2)  size{i} = Size(r{i})
        f{i} = Cast<to=1>(r{i})  sum{i} = ReduceSum<keepdims=0>(f{i}) """
        for i in range(len(bounds))
    )
    outputs = "".join(f", int64[] size{i}, float[] sum{i}" for i in range(len(bounds)))
    model = graph(body, outputs=f"float[] y{outputs}", **weights)
    compiled, options = Compiled(model), quiet_options()
    options.enable_mem_reuse = False  # ONNX Runtime would plan with ONNX's lengths, which differ.
    options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
    compiled.original = cpu_session(model, options)
    compiled.check(random_feeds(model, A=5, Q=2))


def test_a_slice_from_minus_zero_takes_every_row():
    body = """
        x = Concat<axis=1>(a, q)  h = MatMul(x, w0)
        count = Shape<start=1, end=2>(q)  back = Neg(count)  y = Slice(h, back, i99, i1)
    """
    compiled = Compiled(graph(body)).check_lengths()
    feeds = random_feeds(compiled.model, A=3, Q=0)
    assert compiled.session.run(None, feeds)[0].shape == (1, 3, 8)


@pytest.mark.parametrize("k", [2**63 - 1, 1 - 2**63])
def test_a_diagonal_at_the_end_of_int64(k):
    body = f"{CROSS}  t = Trilu(a, k0)  first = Squeeze(a, i0)  e = EyeLike<k={k}>(first)"
    Compiled(graph(body, outputs="float[] y, float[] t, float[] e", k0=k)).check_lengths([(5, 3)])
