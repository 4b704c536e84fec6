import numpy as np
import pytest
from expert_graphs import EXPERTS, STORED, over_joined_rows
from one_pass import around, ops
from support.graphs import Compiled, graph

import ortkv
from ortkv_passes.lower.experts import split_by_expert
from ortkv_passes.ops.experts import CHOSEN_MATMUL
from tools.graphs.build import random_weights
from tools.graphs.oracle import random_feeds

WIDTH = 256


def wide_experts():
    """Their weights fit 16 bits, as a checkpoint's do."""
    stored = random_weights(**dict.fromkeys(["w3", "w4", "w5"], (WIDTH, WIDTH)), router=(WIDTH, 3))
    stored = {name: x.astype("f2").astype("f4") for name, x in stored.items()}
    body = f"h = Concat<axis=1>(a, q) {EXPERTS} y = Relu(m)"
    inputs = f"float[1,A,{WIDTH}] a, float[1,Q,{WIDTH}] q"
    return graph(body, inputs, **STORED | stored | {"flat": [-1, WIDTH]})


def test_each_expert_gets_a_product():
    before, after = (ops(p, "query") for p in around(split_by_expert, over_joined_rows()))
    assert (before[CHOSEN_MATMUL], after[CHOSEN_MATMUL]) == (1, 0)
    assert after["MatMul"] == before["MatMul"] + 3


def test_experts_are_stored_in_16_bits():
    compiled = Compiled(wide_experts()).check_lengths([(5, 3), (1, 1)])
    assert compiled.operators("query").count("Linear") == 3
    assert (compiled.bundle.folder / "weights.bin").stat().st_size < 1.1 * 3 * WIDTH**2 * 2


@pytest.mark.parametrize("rows", [1, 40])
def test_experts_take_integer_precisions(rows):
    model = wide_experts()
    bundle = ortkv.optimize(model, query=["q"], precision="int8", check=False)
    assert [*bundle.manifest.report["precisions"].values()] == ["int8"] * 6  # prime's too
    feeds = random_feeds(model, A=2, Q=rows)
    (expected,) = Compiled(model).original.run(None, feeds)
    (actual,) = ortkv.Session(bundle, threads=1).run(None, feeds)
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)
