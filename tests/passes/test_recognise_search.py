import numpy as np
import pytest
from one_pass import around, ops
from support.graphs import Compiled

from ortkv_passes.ops.search.neutral import FIRST_WITHIN, NEAREST
from ortkv_passes.ops.search.recognise import recognise_search
from tools.graphs import searches
from tools.graphs.searches import DIFFERENCES, EXPANDED, POSITIONS, SQUARED, search_model

TOP = searches.NEAREST
ONLY_INDEX, ONLY_VALUE = {"outputs": "int64[] i"}, {"outputs": "float[] y"}
SEARCHES = {
    "pow": (SQUARED + TOP, {}),
    "mul, points first": (
        """c4 = Unsqueeze(c, two)  p4 = Unsqueeze(p, one)  g = Sub(p4, c4)  s = Mul(g, g)
        e = ReduceSum(s, last)  d = Squeeze(e, last)"""
        + TOP,
        {},
    ),
    "sqrt": (SQUARED + "r = Sqrt(d)  y, i = TopK<largest=0>(r, k)", {}),
    "l2": (DIFFERENCES + "d = ReduceL2<keepdims=0, axes=[3]>(gap)" + TOP, {"opset": 14}),
    "sum of squares, kept": (
        DIFFERENCES + "d = ReduceSumSquare(gap, last)  y, i = TopK<axis=2, largest=0>(d, k)",
        {},
    ),
    "negated": (SQUARED + "m = Neg(d)  y, i = TopK(m, k)", {}),
    "transposed": (
        SQUARED + "t = Transpose<perm=[2,0,1]>(d)  y, i = TopK<axis=0, largest=0>(t, k)",
        {},
    ),
    "argmin": (SQUARED + "i = ArgMin<axis=-1, keepdims=0>(d)", ONLY_INDEX),
    "argmax": (SQUARED + "m = Neg(d)  i = ArgMax<axis=2>(m)", ONLY_INDEX),
    "min": (SQUARED + "y = ReduceMin(d, last)", ONLY_VALUE),
    "start of a sort": (
        SQUARED
        + """n = Shape<start=1, end=2>(p)  v, j = TopK<largest=0>(d, n)
        y = Slice(v, one, k, last)  i = Slice(j, one, k, last)""",
        {},
    ),
    "four coordinates": (SQUARED + TOP, {"centres": "B,Q,4", "points": "B,N,4"}),
    "shared points": (SQUARED + TOP, {"points": "1,N,3"}),
    "shared centres": (SQUARED + TOP, {"centres": "1,Q,3"}),
    "no batch": (
        "c3 = Unsqueeze(c, one)  gap = Sub(c3, p)  d = ReduceL2<keepdims=0>(gap, last)" + TOP,
        {"centres": "Q,2", "points": "N,2"},
    ),
    "radius": (SQUARED + searches.FIRST_WITHIN, {}),
    "radius, fixed": (SQUARED + searches.FIRST_WITHIN, {"centres": "2,Q,3", "points": "2,70,3"}),
    **{
        test: (
            f"""{SQUARED} {POSITIONS} r = Sqrt(d)  test = {test}
            marked = Where(test, {branches})  y, i = TopK<largest=0>(marked, k)""",
            {},
        )
        for test, branches in {
            "Less(d, radius)": "positions, n",
            "GreaterOrEqual(radius, r)": "positions, n",
            "Greater(r, radius)": "n, positions",
            "LessOrEqual(radius, d)": "n, positions",
        }.items()
    },
}
OTHERS = {
    "furthest": (SQUARED + "y, i = TopK(d, k)", {}),
    "unsorted": (SQUARED + "y, i = TopK<largest=0, sorted=0>(d, k)", {}),
    "last of equals": (SQUARED + "i = ArgMin<axis=2, select_last_index=1>(d)", ONLY_INDEX),
    "expanded": (EXPANDED + TOP, {}),
    "wide": (SQUARED + TOP, {"centres": "B,Q,5", "points": "B,N,5"}),
    "cubes": (SQUARED + TOP, {"power": 3.0}),
    "last within": (SQUARED + searches.FIRST_WITHIN.replace("largest=0", "largest=1"), {}),
    "other filling": (
        SQUARED + searches.FIRST_WITHIN.replace("positions, n", "positions, unit"),
        {},
    ),
}


def on_a_lattice(model, lengths, odd):
    """Many equal distances, some on the radius, and `odd` values in some rows."""
    rng, feeds = np.random.default_rng(0), {}
    for value in model.graph.input:
        shape = [
            dim.dim_value or lengths[dim.dim_param] for dim in value.type.tensor_type.shape.dim
        ]
        array = feeds[value.name] = (rng.integers(-2, 3, shape) / 2).astype("f4")
        array[..., ::2, :] += rng.normal(0, 1e-7, array[..., ::2, :].shape).astype("f4")
        for index, number in enumerate(odd):
            array[..., 3 * index :: 11, index % shape[-1]] = number
    return feeds


def check(compiled, odd):
    feeds = on_a_lattice(compiled.model, {"B": 2, "Q": 40, "N": 70}, odd)
    expected = compiled.original.run(None, feeds)
    for chunk in (None, 7):
        for found, wanted in zip(
            compiled.session.run(None, feeds, chunk=chunk), expected, strict=True
        ):
            np.testing.assert_array_equal(found, wanted, strict=True)
    assert not compiled.session.fallbacks


def test_distances_and_a_choice_become_one_node():
    model = search_model(k=2, centres="B,Q,3", points="B,A,3")
    before, after = around(recognise_search, model, query={"c": None})
    assert (ops(before)["Sub"], ops(after)["Sub"], ops(after)[NEAREST]) == (1, 0, 1)


@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
@pytest.mark.parametrize("name", SEARCHES)
def test_each_form_gives_the_same_bits(name, target):
    body, options = SEARCHES[name]
    compiled = Compiled(search_model(body, **options), query=["c"], target=target)
    if target == "onnxruntime":
        wanted = FIRST_WITHIN if "marked" in body else NEAREST
        assert wanted.removeprefix("ortkv::") in compiled.operators("query")
        assert "Sub" not in compiled.operators("query")
    check(compiled, [])
    # With NaN among its numbers, ReduceMin's result depends on their addresses.
    check(compiled, [np.inf, -np.inf, 1e30] if name != "min" else [1e30])
    if name != "min":
        check(compiled, [np.nan, np.inf, 1e30])


@pytest.mark.parametrize("name", OTHERS)
def test_other_choices_stay_as_they_are(name):
    body, options = OTHERS[name]
    compiled = Compiled(search_model(body, **options), query=["c"])
    assert not {"Nearest", "FirstWithin"} & set(compiled.operators("query"))
    feeds = on_a_lattice(compiled.model, {"B": 2, "Q": 8, "N": 12}, [])
    compiled.check({name: np.round(2 * array) for name, array in feeds.items()})
