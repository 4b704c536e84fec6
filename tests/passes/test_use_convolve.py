import numpy as np
import pytest
from support.graphs import Compiled, graph

from tools.graphs.oracle import assert_close

RNG = np.random.default_rng(0)
SHAPES = {"wide": (8, 8, 3), "narrow": (8, 8, 1), "grouped": (8, 4, 3)}
KERNELS = {name: RNG.normal(0, 0.3, shape).astype("f4") for name, shape in SHAPES.items()}
BODY = """a = Conv<pads=[2,2], dilations=[2]>(x, wide, b0)  b = Conv(a, narrow)
    c = Conv<group=2>(b, grouped)  y = Conv<strides=[2]>(c, wide)"""
MODEL = graph(BODY, "float[B,8,T] x", **KERNELS)


def test_a_streams_plain_convolutions_get_the_kernel():
    operators = Compiled(MODEL, grow={"x": 2}).operators("query")
    assert (operators.count("Convolve"), operators.count("Conv")) == (2, 2)


@pytest.mark.parametrize("no_native", ["", "1"])
def test_the_kernel_and_its_function_take_steps_that_finish_no_row(monkeypatch, no_native):
    monkeypatch.setenv("ORTKV_NO_NATIVE", no_native)
    compiled, x = Compiled(MODEL, grow={"x": 2}), RNG.normal(size=(2, 8, 40)).astype("f4")
    session = compiled.session
    cache = session.prime()
    parts = [session.step(cache, {"x": piece})["y"] for piece in np.split(x, [1, 2, 3, 30], 2)]
    joined = np.concatenate([*parts, session.flush(cache)["y"]], 2)
    assert_close(joined, compiled.original.run(None, {"x": x})[0])
