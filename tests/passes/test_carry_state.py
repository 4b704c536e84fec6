import numpy as np
from one_pass import SEQUENCE, around, nodes
from support.graphs import graph

from ortkv_passes.stream.carry import carry_state

KERNEL = np.random.default_rng(0).normal(size=(8, 8, 3)).astype("f4")


def test_a_causal_convolution_reads_its_padding_from_the_state():
    body = """t = Transpose<perm=[0,2,1]>(x)  c = Conv<pads=[4,0], dilations=[2]>(t, kernel)
        y = Transpose<perm=[0,2,1]>(c)"""
    _, after = around(carry_state, graph(body, SEQUENCE, kernel=KERNEL), grow={"x": 1})
    ((state, carried),) = after.carried.items()
    (convolution,) = nodes(after, op="Conv")
    assert state.shape == (1, 8, 4) and carried.first.fill == 0
    assert convolution.attrs["pads"] == (0, 0) and convolution.operand(0).source is state
    assert not after.controls
