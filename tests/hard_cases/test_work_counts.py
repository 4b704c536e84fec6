"""The FLOPs that `explain` reports, for standard, fused and quantised products."""

import numpy as np
import pytest
from support.graphs import Compiled, graph

ROWS, KEYS, WIDTH = 5, 3, 8
LINEAR = 2 * ROWS * WIDTH * WIDTH
ATTENTION = 4 * ROWS * WIDTH
MS = "com.microsoft."
BYTES = "n = QuantizeLinear(q, unit, middle)"
CASES = {
    "y = MatMul(q, w0)": LINEAR,
    "t = Squeeze(q, i0)  y = Gemm<transB=1>(t, packed_rows)": 3 * LINEAR,
    f"y = {MS}FusedMatMul<transB=1>(q, packed_rows)": 3 * LINEAR,
    f"y = {MS}DynamicQuantizeMatMul(q, small, unit)": LINEAR,
    f"y = {MS}MatMulNBits<K=8, N=8, bits=4, block_size=16>(q, nibbles, b0)": LINEAR,
    f"{BYTES} y = {MS}MatMulIntegerToFloat(n, small, unit, unit, middle)": LINEAR,
    f"y = {MS}MultiHeadAttention<num_heads=2>(q, a, a)": ATTENTION * KEYS,
    f"y, k, v = {MS}MultiHeadAttention<num_heads=2>(q, a, a)": ATTENTION * KEYS,
    f"y = {MS}Attention<num_heads=2>(q, packed, biases)": 3 * LINEAR + ATTENTION * ROWS,
    f"y = {MS}Attention<num_heads=2>(q, packed, biases, count)": 3 * LINEAR + ATTENTION * ROWS,
    f"""y, k, v = {MS}GroupQueryAttention<num_heads=1, kv_num_heads=1>
        (q, q, q, "", "", last, count)""": ATTENTION * ROWS,
    f"""t = MatMul(q, packed)  y, k, v = {MS}GroupQueryAttention<num_heads=1, kv_num_heads=1>
        (t, "", "", "", "", last, count)""": 3 * LINEAR + ATTENTION * ROWS,
    f"t = Squeeze(q, i0)  y = {MS}CDist(t, w0)": LINEAR,
    "y = RNN<hidden_size=8>(q, cell, cell)": 2 * LINEAR,
}


@pytest.mark.parametrize(("body", "flops"), CASES.items(), ids=range(len(CASES)))
def test_flops_of_one_operator(body, flops):
    rng = np.random.default_rng(0)
    shapes = {"packed": (8, 24), "packed_rows": (24, 8), "biases": (24,), "cell": (1, 8, 8)}
    weights = {name: rng.normal(0, 0.3, shape).astype("f4") for name, shape in shapes.items()}
    weights |= {
        "small": rng.integers(-9, 9, (8, 8), "i1"),
        "nibbles": rng.integers(0, 256, (8, 1, 8), "u1"),
        "middle": np.uint8(128),
        "count": np.array([ROWS], "i4"),
        "last": np.array([ROWS - 1], "i4"),
    }
    model = graph(body, f"float[1,{KEYS},8] a, float[1,{ROWS},8] q", unit=0.1, **weights)
    assert Compiled(model).report["flops"]["original"] == flops
