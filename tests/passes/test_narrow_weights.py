import numpy as np
import pytest
from one_pass import around, nodes
from onnx import TensorProto
from support.graphs import graph

from ortkv_passes.lower.narrow import narrow_weights
from tools.graphs.build import random_weights

TABLE = random_weights(table=(1024, 64))["table"]
EXACT = TABLE.astype(np.float16).astype(np.float32)


def stored_types(program):
    ours = [node.weight for node in nodes(program, "query", "constant")]
    return [weight.dtype for weight in (*ours, *program.source.weights.values())]


def test_a_table_that_fits_16_bits_is_stored_so_in_every_graph():
    model = graph("y = Gather(table, q)", "int64[1,Q] q", table=EXACT)
    before, after = around(narrow_weights, model)
    assert stored_types(before) == [TensorProto.FLOAT] * 2
    assert stored_types(after) == [TensorProto.FLOAT16] * 2


@pytest.mark.parametrize(("body", "table"), [("", TABLE), ("z = Max(table)", EXACT)])
def test_a_table_that_would_change_or_has_another_reader_stays(body, table):
    outputs = "float[] y" + ", float[] z" * bool(body)
    model = graph(f"y = Gather(table, q) {body}", "int64[1,Q] q", outputs, table=table)
    _, after = around(narrow_weights, model)
    assert after.source.weights["table"].dtype == TensorProto.FLOAT
