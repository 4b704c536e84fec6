"""A refusal tells a model that reads later rows from an operator that has no rule."""

import numpy as np
import pytest
from support.graphs import Compiled, graph

import ortkv

WEIGHTS = {"gates": np.ones((1, 24, 8), "f4") / 8, "kernel": np.ones((8, 8, 2), "f4")}
RECURRENT = """t = Transpose<perm=[1,0,2]>(x)
    [culprit] y = GRU<hidden_size=8, direction="{}">(t, gates, gates)"""


def grown(body):
    return Compiled(graph(body, "float[1,T,8] x", **WEIGHTS), grow={"x": 1})


@pytest.mark.parametrize(
    "body",
    [
        "image = Unsqueeze(x, i3)  [culprit] y = LRN<size=3, alpha=1.0>(image)",
        "t = Transpose<perm=[0,2,1]>(x)  c = Conv<pads=[0,1]>(t, kernel)"
        "  u = Transpose<perm=[0,2,1]>(c)  image = Unsqueeze(u, i3)"
        "  [culprit] y = LRN<size=3, alpha=1.0>(image)",
    ],
)
def test_a_bounded_operator_with_no_rule_is_called_unsupported(body):
    with pytest.raises(ortkv.Error, match=r"'culprit'.* is not supported") as refusal:
        grown(body)
    assert "not causal" not in str(refusal.value)


@pytest.mark.parametrize(
    "body",
    [
        RECURRENT.format("reverse"),
        "[culprit] y = Softmax<axis=1>(x)",
        "[culprit] y = CumSum<reverse=1>(x, s1)",
        "t = Transpose<perm=[0,2,1]>(x)  c = Conv<pads=[0,1], strides=[2]>(t, kernel)"
        "  [culprit] y = InstanceNormalization(c, b0, b1)",
    ],
)
def test_one_that_reads_later_rows_is_not_causal(body):
    with pytest.raises(ortkv.Error, match=r"not causal .* 'culprit'"):
        grown(body)


def test_an_output_with_no_rows_of_its_own_is_noted():
    notes = grown("y = Concat<axis=1>(x, x)").report["notes"]
    assert any("returns all of 'y'" in note for note in notes)
