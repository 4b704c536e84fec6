"""Compiles up to one pass, and runs the dumped program on either side of it in ONNX Runtime."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from ortkv_passes import TARGETS
from ortkv_passes.emit.dump import graphs_of, write_steps
from ortkv_passes.frontend.load import load
from ortkv_passes.frontend.roles import assign_roles
from ortkv_passes.ir.marks import with_length
from ortkv_passes.ir.topology import Topology
from ortkv_passes.partition.cut import cut
from ortkv_passes.pipeline import passes, run
from ortkv_passes.program import Program
from tools.graphs.oracle import answers, assert_close, original, random_feeds

OLD_ROWS, CAPACITY = 5, 12
CUDA = TARGETS["cuda"]
# Causal attention over a sequence `x`.
DECODER = """
    q = MatMul(x, w0)  k = MatMul(x, w1)  v = MatMul(x, w2)
    kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, kt)
    n = Shape<start=1, end=2>(x)  square = Concat<axis=0>(n, n)
    low = ConstantOfShape<value=float[1] {-inf}>(square)  mask = Trilu(low, s1)
    masked = Add(s, mask)  p = Softmax<axis=-1>(masked)  y = MatMul(p, v)
"""
SEQUENCE = "float[1,T,8] x"


def around(step, model, target=TARGETS["onnxruntime"], precision=None, tolerance=None, **roles):
    """The programs before and after the first run of `step`. Both give the original's results."""
    source, history = load(model), []
    inputs = assign_roles(source, roles or {"query": {"q": None}})
    start = Program(source, target, inputs, precision=precision)
    run(start, passes(target), history)
    index = [name for name, _ in history].index(step.__name__)
    pair = [start, *(program for _, program in history)][index : index + 2]
    feeds = random_feeds(model, A=OLD_ROWS, Q=3, T=OLD_ROWS + 3, B=2)
    expected = original(model).run(None, feeds)
    for program in pair:
        for found, wanted in zip(results(program, feeds), expected, strict=True):
            only_new = any(output.step_rows for output in program.outputs)
            assert_close(found, wanted[:, OLD_ROWS:] if only_new else wanted, tolerance)
    return pair


def nodes(program, graph="", op=None):
    """Those of one graph, or of the only one before the cut."""
    entry = graphs_of(program)[graph]
    with program.graph.measuring(entry.measures):
        found = Topology(entry.outputs.values()).nodes
    return [node for node in found if op in (None, node.op)]


def ops(program, graph=""):
    return Counter(node.op for node in nodes(program, graph))


def controls(program, length):
    """The controls of a step that follows `length` rows and wants all its outputs."""
    names = {x: name for name, x in program.graphs["query"].inputs.items()}
    given = {"length": length, "kept": length, "tail": CAPACITY, "end": 0}
    values = {x: np.array(given[key]) for key, x in program.controls.items() if x in names}
    for key, x in program.shape_controls.items():
        values[x] = np.zeros((given.get(key, 0), 0), "f4")
    return {names[x]: value for x, value in values.items() if x in names}


def results(program, feeds):
    """The outputs, from the files of the dump. A growing cache takes two steps."""
    program = cut(program) if program.stream and not program.graphs else program
    with tempfile.TemporaryDirectory() as folder:
        write_steps([("step", program)], Path(folder))
        files = Path(folder).glob("*.onnx")
        sessions = {"".join(file.name.split(".")[1:-1]): original(file) for file in files}

    def call(graph, values):
        wanted = [value.name for value in sessions[graph].get_inputs()]
        optional = sessions[graph].get_overridable_initializers()
        wanted += [value.name for value in optional if value.name in values]
        return answers(sessions[graph], {name: values[name] for name in wanted})

    joined = [spec.name for spec in program.inputs if spec.is_joined and spec.anchors]
    old = {name: feeds[name][:, :OLD_ROWS] for name in joined}
    new = feeds | {name: feeds[name][:, OLD_ROWS:] for name in joined}
    if program.graphs:
        values = call("prime", feeds | old)
        growing = [slot for slot in program.cache.values() if slot.rows]
        if growing or program.carried:
            for slot in (slot for slot in growing if slot.in_place):
                shape = with_length(values[slot.name].shape, slot.axis, CAPACITY)
                values[slot.name] = np.ones(shape, values[slot.name].dtype)
            first = call("query", values | feeds | old | controls(program, 0))
            values |= {slot.name: first[slot.rows_name] for slot in growing}
            values |= {each.name: first[each.next_name] for each in program.carried.values()}
            values |= controls(program, OLD_ROWS)
        values |= call("query", values | new)
        assert all(values[guard.name] for guard in program.guards)
        parts = [([values[part.name] for part in o.parts], o.axis or 0) for o in program.outputs]
        return [np.concatenate(*pair) for pair in parts]
    new |= {f"{name}.old": rows for name, rows in old.items()}
    if program.cache:
        shapes = [[n if isinstance(n, int) else 0 for n in x.shape] for x in program.cache]
        first = call(
            "", feeds | old | {f"cache_{i}": np.zeros(s, "f4") for i, s in enumerate(shapes)}
        )
        new |= {f"cache_{i}": first[f"new_rows_{i}"] for i in range(len(shapes))}
    values = call("", new)
    assert all(values[f"guard_{index}"] for index in range(len(program.guards)))
    return [values[output.name] for output in program.source.proto.graph.output]
