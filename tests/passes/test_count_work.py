from one_pass import around
from support.graphs import joined

from ortkv_passes import TARGETS
from ortkv_passes.partition.schedule import schedule
from ortkv_passes.partition.work import count_work, estimated_work
from tools.graphs.searches import EXPANDED, NEAREST, search_model


def test_each_graph_is_counted_at_typical_lengths():
    before, after = around(count_work, joined("m = Relu(h)"))
    one_side = 2 * 2 * 1024 * 8 * 8
    assert not before.flops
    assert after.flops == {"original": 2 * one_side, "prime": one_side, "query": one_side}
    assert after.bytes_per_row == 2 * 8 * 4  # a node's operand and its result


def work_of(model, target="onnxruntime", **roles):
    return estimated_work(around(schedule, model, TARGETS[target], **roles)[1])


def test_work_that_is_no_product_counts():
    model = joined("p = ReduceMax(a, i1)  e = Exp(h)  m = Add(e, p)")
    work, flops = work_of(model), around(count_work, model)[1].flops
    assert all(work[name] > 2 * flops[name] for name in flops)


def test_a_search_saves_much_only_with_an_index():
    model, roles = search_model(points="B,A,3", k=2), {"query": {"c": None}}
    native, portable = (work_of(model, target, **roles) for target in ("onnxruntime", "portable"))
    assert native["query"] < native["original"] / 20 and native["prime"] > 0
    assert portable["original"] / 8 < portable["query"] < portable["original"]


def test_tiles_save_memory_and_no_work():
    model, roles = search_model(EXPANDED + NEAREST, points="B,A,3", k=2), {"query": {"c": None}}
    work = work_of(model, **roles)
    assert 0.95 < work["query"] / work["original"] < 1.05
    assert around(count_work, model, **roles)[1].bytes_per_row < 200
