"""Past a stated limit the compiler refuses at once, or saves less and stays exact."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.graphs import JOIN, Compiled, graph, joined

import ortkv
from ortkv_passes import limits
from tools.graphs.oracle import random_feeds


def function(name, body):
    return f'<domain: "local", opset_import: ["": 18, "local": 1]> {name} (u) => (v) {{ {body} }}'


def calls(depth, body):
    """Functions F0 to F`depth`. In `body`, NEXT is the next of them."""
    chain = [function(f"F{n}", body.replace("NEXT", f"local.F{n + 1}")) for n in range(depth)]
    return joined(
        "m = local.F0(h)", functions="".join([*chain, function(f"F{depth}", "v = Tanh(u)")])
    )


def branches(depth):
    def returning(node):
        result = helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None)
        return helper.make_graph([node], "branch", [], [result])

    model = joined("t = ReduceSum<keepdims=0>(a)  c = Greater(t, zero)  m = Neg(h)", zero=0.0)
    node = model.graph.node[-2]
    for level in range(depth):
        other = returning(helper.make_node("Abs", ["h"], [f"other{level}"]))
        leaf = returning(helper.make_node("Neg", ["h"], [f"taken{level}"]))
        node.CopyFrom(
            helper.make_node("If", ["c"], node.output, then_branch=leaf, else_branch=other)
        )
        node = next(a for a in node.attribute if a.name == "then_branch").g.node[0]
    return model


def test_nesting_within_the_limit_compiles():
    assert Compiled(calls(limits.MAX_NESTING - 1, "v = NEXT(u)")).check_lengths().saved == 0.5
    Compiled(branches(8)).check_lengths()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: calls(limits.MAX_NESTING + 1, "v = NEXT(u)"), "nest more than 30"),
        (lambda: calls(1, "v = local.F0(u)"), "call themselves"),
        (lambda: branches(limits.MAX_NESTING + 1), "nested more than 30"),
        (lambda: calls(25, "t = NEXT(u)  v = NEXT(t)"), "33,554,4.. nodes once inlined"),
    ],
    ids=["deep calls", "recursion", "deep branches", "calls that double"],
)
def test_nesting_and_size_past_the_limit_are_refused(model, message):
    with pytest.raises(ortkv.Error, match=message):
        ortkv.optimize(model(), query=["q"], check=False)


@pytest.mark.parametrize("pairs", [limits.MAX_TILES // 2, limits.MAX_TILES // 2 + 1])
def test_a_tensor_with_too_many_tiles_is_computed_whole(pairs):
    body = f"x = Concat<axis=1>({', '.join(['a, q'] * pairs)})  y = MatMul(x, w0)"
    compiled = Compiled(graph(body)).check_lengths([(2, 3)])
    assert (compiled.saved > 0.5) == (2 * pairs <= limits.MAX_TILES)


def test_tiles_that_double_at_every_layer_stay_bounded():
    layers = [
        f"c{n} = Concat<axis=1>(x{n}, x{n})  t{n} = Tanh(c{n})  x{n + 1} = Slice(t{n}, i1, i9, i1)"
        for n in range(24)
    ]
    doubling = [f"c{n} = Concat<axis=1>(x{n}, x{n})  x{n + 1} = Tanh(c{n})" for n in range(40)]
    for body in (layers, doubling):
        model = graph(f"x0 = Concat<axis=1>(a, q)  {' '.join(body)}  y = Neg(x{len(body)})")
        compiled = Compiled(model)
        assert len(compiled.operators("query")) < 40 * len(body)
        if body is layers:
            compiled.check_lengths([(2, 3)])


@pytest.mark.parametrize(
    "huge",
    [
        "e = ConstantOfShape(square)  g = Cos(e)  t = ReduceSum(g)",
        "e = Range(s0, many, s1)  g = Cast<to=1>(e)  t = ReduceSum(g)",
        "e = Tile(w0, square)  t = ReduceSum(e)",
        "e = Pad(b0, sides)  t = ReduceSum(e)",
        "e = OneHot(i0, many, pair)  t = ReduceSum(e)",
    ],
)
def test_huge_constants_are_not_folded(huge):
    numbers = {"square": [10**6] * 2, "many": 10**12, "sides": [10**12, 0]}
    model = graph(f"{JOIN} {huge}  y = Add(h, t)", pair=np.array([0, 1], "f4"), **numbers)
    assert ortkv.optimize(model, query=["q"], check=False).nbytes < 100_000


def test_lengths_that_square_at_every_step_are_read_at_run_time():
    steps = " ".join(f"p{n} = Mul(n{n}, n{n})  n{n + 1} = Add(p{n}, n0)" for n in range(40))
    body = f"""n0 = Shape<start=1, end=2>(x)  {steps}  odd = Mod(n40, i2)  f = Cast<to=1>(odd)
        m = Add(h, f)"""
    Compiled(joined(body)).check_lengths()


def test_a_node_with_thousands_of_operands():
    model = graph(f"{JOIN} y = Sum({', '.join(['h'] * 3000)})")
    assert Compiled(model).check(random_feeds(model, A=2, Q=3)).saved == 0.5
