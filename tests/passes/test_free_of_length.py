import numpy as np
import pytest
from one_pass import CUDA, DECODER, SEQUENCE, around, nodes
from support.graphs import graph

from ortkv_passes.ir import dims
from ortkv_passes.lower.cuda.replay import free_of_length

WINDOW = DECODER.replace(
    "masked = Add(s, mask)",
    "back = Neg(s3)  far = Trilu<upper=0>(low, back)  near = Add(s, far)  masked = Add(near, mask)",
)
PLACED = "rows = Slice(table, i0, n, i0)  placed = Add(x, rows)" + DECODER.replace(
    "MatMul(x", "MatMul(placed"
)
PLACED = "n = Shape<start=1, end=2>(x)" + PLACED.replace("n = Shape<start=1, end=2>(x)", "")


@pytest.mark.parametrize("body", [DECODER, WINDOW, PLACED], ids=["causal", "window", "positions"])
def test_nothing_mentions_the_rows_so_far(body):
    table = np.random.default_rng(0).normal(size=(20, 8)).astype("f4")
    model = graph(body, SEQUENCE, table=table)
    before, after = around(free_of_length, model, CUDA, grow={"x": 1})
    (old,) = dims.leaves(after.rows.old)
    assert any(old in node.atoms for node in nodes(before, "query"))
    assert not any(old in node.atoms for node in nodes(after, "query"))
    assert after.replayable


def test_a_sum_over_the_old_rows_would_take_in_the_spare_ones():
    _, after = around(
        free_of_length,
        graph(DECODER.replace("y =", "u =") + "y = CumSum(u, s1)", SEQUENCE),
        CUDA,
        grow={"x": 1},
    )
    assert not after.replayable
