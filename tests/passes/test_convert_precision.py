import numpy as np
import pytest
from one_pass import CUDA, around, nodes
from onnx import TensorProto
from support.graphs import graph

from ortkv_passes.lower.precision import convert_precision

FEATURES = "h = MatMul(q, w0)  f = Relu(h) "
WIDE, HALF = TensorProto.FLOAT, TensorProto.FLOAT16


def types(body, op, **weights):
    _, after = around(convert_precision, graph(body, **weights), CUDA, "float16", 5e-3)
    return [node.outputs[0].dtype for node in nodes(after, "query", op)]


def test_a_layer_on_the_inputs_own_units_stays_and_the_next_is_converted():
    assert types(FEATURES + "y = MatMul(f, w1)", "MatMul") == [WIDE, HALF]


@pytest.mark.parametrize("last", ["Sin(m)", "Floor(m)"])
def test_what_leads_to_an_angle_or_an_index_stays(last):
    assert types(FEATURES + f"m = MatMul(f, w1)  y = {last}", "MatMul") == [WIDE, WIDE]


def test_a_bias_follows_its_layer_and_a_residual_sum_does_not():
    body = FEATURES + "m = MatMul(f, w1)  c = Add(m, b0)  n = MatMul(f, w2)  y = Add(c, n)"
    assert types(body, "Add") == [HALF, WIDE]


def test_a_spelled_norm_stays():
    body = (
        FEATURES
        + """m = MatMul(f, w1)  square = Mul(m, m)  mean = ReduceMean(square, m1)
        root = Sqrt(mean)  y = Div(m, root)"""
    )
    assert [types(body, op) for op in ("Mul", "ReduceMean", "Div")] == [[WIDE]] * 3


@pytest.mark.parametrize("scale", [1e6, 1e-7])
def test_a_weight_out_of_range_stays(scale):
    weight = np.random.default_rng(0).normal(0, scale, (8, 8)).astype("f4")
    assert types(FEATURES + "y = MatMul(f, w1)", "MatMul", w1=weight) == [WIDE, WIDE]
