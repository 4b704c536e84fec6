import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.graphs import graph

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
from tools.graphs.oracle import assert_close, original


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
