import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.graphs import Compiled, graph

from ortkv_passes import TARGETS
from ortkv_passes.emit.dump import write_steps
from ortkv_passes.frontend.load import load
from ortkv_passes.ir import views
from ortkv_passes.ir.build import op
from ortkv_passes.ir.graph import FLOAT, Graph, Type
from ortkv_passes.ir.stage import Stage, known_at
from ortkv_passes.lower.empty import pad_empty_convolutions
from ortkv_passes.program import EntryPoint, Program
from tools.graphs.build import random_weights
from tools.graphs.oracle import answers, assert_close, original, random_feeds


def test_a_convolution_over_old_rows_always_has_one():
    program = Program(load(graph("y = Relu(q)")), TARGETS["portable"], [], graph=Graph({"": 18}))
    old = program.graph.input("old", Type(FLOAT, (1, 8, None)), known_at(Stage.OLD_ROWS))
    kernel = views.constant(program.graph, random_weights(w=(8, 8, 3))["w"])
    entry = EntryPoint({"old": old}, {"y": op("Conv", old, kernel, pads=(2, 0))})
    before = replace(program, graphs={"query": entry})
    with tempfile.TemporaryDirectory() as folder:
        write_steps([("before", before), ("after", pad_empty_convolutions(before))], Path(folder))
        plain, padded = map(original, sorted(Path(folder).glob("*.onnx")))
    rows = random_weights(old=(1, 8, 4))
    assert_close(padded.run(None, rows), plain.run(None, rows))
    none = {"old": np.zeros((1, 8, 0), "f4")}
    assert padded.run(None, none)[0].shape == (1, 8, 0)
    with pytest.raises(Exception, match="Invalid input shape"):
        plain.run(None, none)


def test_a_causal_convolution_may_have_no_anchor_rows():
    body = """rest = Slice(a, i1, end, i1)  x = Concat<axis=1>(rest, q)
        front = Constant<value_ints=[0,1,0,0,0,0]>()  later = Pad(x, front)
        t = Transpose<perm=[0,2,1]>(later)  y = Conv<pads=[2,0]>(t, kernel)"""
    compiled = Compiled(graph(body, end=np.int64([2**63 - 1]), **random_weights(kernel=(8, 8, 3))))
    assert "Conv" in compiled.operators("prime")
    for anchors, queries in [(3, 2), (1, 2), (3, 0)]:
        feeds = random_feeds(compiled.model, A=anchors, Q=queries)
        found = compiled.session.query(compiled.session.prime({"a": feeds["a"]}), {"q": feeds["q"]})
        assert_close(found, answers(compiled.original, feeds))
