"""The self-check's own way to bound the memory of a distance matrix."""

import pytest

from ortkv._verify import row_blocks
from ortkv._verify.original import LONG_AXIS, Original
from tools.graphs.oracle import assert_close, random_feeds
from tools.graphs.searches import EXPANDED, FIRST_WITHIN, NEAREST, SQUARED, search_model

VALUES = {"outputs": "float[] y"}
CASES = {
    "nearest": (SQUARED + NEAREST, {}, True),
    "within": (SQUARED + FIRST_WITHIN, {}, True),
    "fixed": (SQUARED + NEAREST, {"centres": "2,50,3", "points": f"2,{LONG_AXIS},3"}, True),
    "along the centres": (SQUARED + "y, i = TopK<axis=1>(d, k)", {}, True),
    "expanded": (
        EXPANDED + "low = Clip(d, radius)  r = Sqrt(low)  y = ReduceMin<keepdims=0>(r, two)",
        VALUES,
        True,
    ),
    "weighted": (SQUARED + "w = Softmax(d)  y = MatMul(w, p)", VALUES, True),
    "both ways": (
        SQUARED + "a = ReduceMin(d, one)  b = ReduceMin(d, two)  y = Add(a, b)",
        VALUES,
        False,
    ),
    "read again": (
        SQUARED + "m = ReduceMin(d, two)  e = Sub(d, m)  y = ReduceMax(e, two)",
        VALUES,
        False,
    ),
    "returned": (SQUARED + "y = Neg(d)", VALUES, False),
}


@pytest.mark.parametrize("name", CASES)
def test_blocks_equal_the_original(name, monkeypatch):
    monkeypatch.setattr(row_blocks, "SCORES_PER_BLOCK", 350_000)
    body, options, in_blocks = CASES[name]
    model = search_model(body, **options)
    original, feeds = Original(model), random_feeds(model, B=2, Q=50, N=LONG_AXIS)
    blocked = original.run(feeds)
    assert original.ran_in_row_blocks == in_blocks
    assert_close(blocked, original.run_as_it_is(feeds), 1e-5)
