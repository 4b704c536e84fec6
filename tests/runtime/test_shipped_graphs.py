"""The ONNX files in the package are what tools/generate makes today."""

import onnx
import pytest

from ortkv._runtime.ort.providers import PROBE
from ortkv._twinkv.node import MODEL_PATH
from tools.generate.graphs import probe_model


def wiring(function):
    """A label for each output that covers every operator, attribute and wire that leads to it.

    onnxscript varies the names of values, and the order of an If's results and a Loop's state.
    """
    known = {"": ""} | {name: label("input", slot) for slot, name in enumerate(function.input)}
    return labels(function.node, function.output, known)


def label(*parts):
    return hash(repr(parts))


def labels(nodes, outputs, known):
    known = dict(known)
    for node in nodes:
        known |= zip(node.output, results(node, known), strict=True)
    return [known[name] for name in outputs]


def results(node, known):
    def inside(graph, inputs=()):
        assert not graph.initializer
        given = dict(zip((value.name for value in graph.input), inputs, strict=True))
        return labels(graph.node, [value.name for value in graph.output], known | given)

    inputs = [known[name] for name in node.input]
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    if node.op_type == "If":
        branches = inside(attributes["then_branch"]), inside(attributes["else_branch"])
        return [label("If", inputs, pair) for pair in zip(*branches, strict=True)]
    if node.op_type == "Loop":
        state = inputs[1:]
        for trip in range(len(state)):  # Enough for each carried value to reach every other.
            after = inside(attributes["body"], [label("trip", trip), *state])
            state = [label(*pair) for pair in zip(state, after, strict=True)]
        return [label("Loop", inputs[0], state[0], value) for value in state[1:]]
    for name, value in attributes.items():
        if isinstance(value, onnx.TensorProto):
            attributes[name] = value.data_type, onnx.numpy_helper.to_array(value).tolist()
    described = node.domain, node.op_type, inputs, sorted(attributes.items())
    return [label(described, slot) for slot in range(len(node.output))]


def test_the_probe_graph_is_current():
    assert onnx.load(PROBE) == probe_model(), "run python -m tools.generate.graphs"


def test_the_twinkv_function_is_current():
    from tools.generate.twinkv_function import build_model

    stored, built = onnx.load(MODEL_PATH), build_model()
    onnx.checker.check_model(stored, full_check=True)
    assert (stored.graph, stored.opset_import) == (built.graph, built.opset_import)
    assert stored.functions[0].opset_import == built.functions[0].opset_import
    assert wiring(stored.functions[0]) == wiring(built.functions[0]), "repair.onnx is stale"


@pytest.mark.parametrize("fault", ["swapped inputs", "renamed attribute", "swapped outputs"])
def test_the_comparison_sees_a_fault(fault):
    function = onnx.load(MODEL_PATH).functions[0]
    before = wiring(function)
    branch = next(a.g for a in function.node[-1].attribute if a.name == "then_branch")
    if fault == "swapped inputs":
        next(node for node in branch.node if node.op_type == "Sub").input.reverse()
    elif fault == "renamed attribute":
        next(a for node in branch.node for a in node.attribute if a.name == "end").name = "start"
    else:
        function.output.reverse()
    assert wiring(function) != before
