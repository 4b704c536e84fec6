"""A refusal tells a model that reads later rows from an operator that has no rule."""

import numpy as np
import pytest
from support.graphs import Compiled, graph

import ortkv

WEIGHTS = {"gates": np.ones((1, 24, 8), "f4") / 8, "kernel": np.ones((8, 8, 2), "f4")}
RECURRENT = """t = Transpose<perm=[1,0,2]>(x)
    [culprit] y = GRU<hidden_size=8, direction="{}">(t, gates, gates)"""
ALONG_ROWS = "t = Transpose<perm=[0,2,1]>(x)  [culprit] y = {}"


def grown(body):
    return Compiled(graph(body, "float[1,T,8] x", **WEIGHTS), grow={"x": 1})


@pytest.mark.parametrize(
    "body",
    [
        RECURRENT.format("forward"),
        ALONG_ROWS.format("MaxPool<kernel_shape=[3], pads=[2,0]>(t)"),
        ALONG_ROWS.format("Conv<strides=[2], pads=[1,0]>(t, kernel)"),
        ALONG_ROWS.format("ConvTranspose<strides=[2]>(t, kernel)"),
    ],
)
def test_a_causal_operator_with_no_rule_is_called_unsupported(body):
    with pytest.raises(ortkv.Error, match=r"'culprit'.* is not supported") as refusal:
        grown(body)
    assert "not causal" not in str(refusal.value)


@pytest.mark.parametrize(
    "body",
    [
        RECURRENT.format("reverse"),
        "[culprit] y = Softmax<axis=1>(x)",
        ALONG_ROWS.format("Conv<pads=[0,1]>(t, kernel)"),
    ],
)
def test_one_that_reads_later_rows_is_not_causal(body):
    with pytest.raises(ortkv.Error, match=r"not causal .* 'culprit'"):
        grown(body)


def test_an_output_with_no_rows_of_its_own_is_noted():
    notes = grown("y = Concat<axis=1>(x, x)").report["notes"]
    assert any("returns all of 'y'" in note for note in notes)
