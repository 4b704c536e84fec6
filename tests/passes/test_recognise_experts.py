import numpy as np
import pytest
from expert_graphs import EXPERTS, STORED, over_joined_rows
from one_pass import DECODER, SEQUENCE, around, ops
from support.graphs import Compiled, graph

from ortkv_passes.ops.experts import CHOSEN_MATMUL, recognise_experts
from tools.graphs.oracle import random_feeds


def test_sorting_splitting_and_putting_back_become_one_operator():
    _, after = around(recognise_experts, over_joined_rows())
    assert ops(after)[CHOSEN_MATMUL] == 1
    assert not {"TopK", "Split", "Gather"} & set(ops(after))


def test_the_anchors_rows_are_cached_and_the_queries_run_in_chunks():
    compiled = Compiled(over_joined_rows()).check_lengths()
    assert compiled.manifest.chunking.exact
    assert compiled.saved >= 0.5 and not compiled.stops


@pytest.mark.parametrize("target", ["onnxruntime", "portable", "cuda"])
def test_a_decoder_steps_through_experts_that_no_row_chooses(target):
    body = f"h = Identity(x) {EXPERTS} {DECODER.replace('(x, w', '(m, w')}"
    model = graph(body, SEQUENCE, **STORED)
    compiled = Compiled(model, grow={"x": 1}, target=target)
    compiled.check_steps(random_feeds(model, T=12), [7, 1, 1, 3])
    assert not compiled.report["notes"]
    assert not compiled.manifest.replayable  # The parts' sizes follow the values.


@pytest.mark.parametrize(
    ("right", "wrong", "stored"),
    [
        ("Gather(all, places)", "Gather(all, order)", {}),
        ("Gather(rows, order)", "Gather(rows, places)", {}),
        ("TopK<largest=0>(chosen", "TopK(chosen", {}),
        ("(e0, e1, e2)", "(e1, e0, e2)", {}),
        ("", "", {"numbers": np.array([[1], [0], [2]])}),
    ],
)
def test_a_near_miss_is_left_as_it_is(right, wrong, stored):
    _, after = around(recognise_experts, over_joined_rows(EXPERTS.replace(right, wrong), **stored))
    assert CHOSEN_MATMUL not in ops(after)
