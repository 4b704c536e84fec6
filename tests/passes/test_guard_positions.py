import numpy as np
from one_pass import CUDA, SEQUENCE, around
from support.graphs import graph

from ortkv_passes.ir.topology import Topology
from ortkv_passes.lower.cuda.guards import guard_positions

COUNTED = "shape = Shape(x)  n = Gather(shape, s1)  positions = Range(s0, n, s1) "
TABLE = np.random.default_rng(0).normal(size=(8, 8)).astype("f4")


def added_guards(body):
    model = graph(COUNTED + body + " y = Add(x, rows)", SEQUENCE, table=TABLE)
    before, after = around(guard_positions, model, CUDA, grow={"x": 1})
    return after.guards[len(before.guards) :]


def test_the_last_row_of_a_table_of_positions_is_the_last_that_is_allowed():
    (guard,) = added_guards("rows = Gather(table, positions)")
    (test,) = [
        node for node in Topology([guard.holds]).nodes if node.op == "Less" and node.outputs[0].rank
    ]
    assert test.operand(1).fill == len(TABLE)


def test_bounded_indices_need_no_guard():
    assert not added_guards("buckets = Min(positions, s3)  rows = Gather(table, buckets)")
