import numpy as np
import pytest
from one_pass import SEQUENCE, around, nodes
from support.graphs import Compiled, graph

import ortkv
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


def test_a_steps_work_is_that_of_its_own_rows_and_its_lengths_take_few_nodes():
    layers = [f"c{n} = Conv<pads=[{n},1], dilations=[{n}]>(c{n - 1}, kernel)" for n in range(1, 9)]
    body = f"c0 = Identity(x)  {' '.join(layers)}  y = ConvTranspose<strides=[2]>(c8, kernel)"
    model = graph(body, "float[1,8,T] x", kernel=KERNEL)
    tabled, spelled = (
        Compiled(model, grow={"x": 2}, target=t) for t in ("onnxruntime", "portable")
    )
    assert tabled.report["flops"]["query"] == 2 * KERNEL.size * (8 + 2)  # 2 rows overlap at the end
    assert len(tabled.operators("query")) < len(spelled.operators("query")) / 2


def test_a_state_whose_shape_the_runtime_could_not_work_out_is_refused():
    body = "some = Slice(x, i0, i2, i0)  y = Conv<pads=[2,0], strides=[2]>(some, kernel)"
    with pytest.raises(ortkv.Error, match="not supported"):
        Compiled(graph(body, "float[B,8,T] x", kernel=KERNEL), grow={"x": 2})
