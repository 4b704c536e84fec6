"""Respells a compression graph for runtimes that stray from ONNX's specification."""

import onnx
import onnx.inliner

from ortkv._builder import INT64, Builder

_LONGEST_STABLE = 46340  # OpenVINO computes int64 as int32, and a sort key reaches its square.


def portable(model: onnx.ModelProto) -> onnx.ModelProto:
    model = onnx.inliner.inline_local_functions(model)
    del model.opset_import[1:]
    _respell(Builder("portable/"), model.graph)
    return model


def _respell(op: Builder, graph: onnx.GraphProto) -> None:
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _respell(op, attribute.g)
        if node.op_type == "Loop" and not node.input[1]:
            node.input[1] = op.Identity(True).name  # The reference evaluator takes none for false.
        if node.op_type == "TopK":
            _stable_top(op, node)
        else:
            op.add(node)
        nodes += op.take()
    graph.ClearField("node")
    graph.node.extend(nodes)


def _stable_top(op: Builder, node: onnx.NodeProto) -> None:
    """A tie must go to the lower row, which OpenVINO's TopK ignores. Two twins always tie."""
    given = {attribute.name: attribute.i for attribute in node.attribute}
    (x, count), axis = node.input, given.get("axis", -1)
    n = op.Gather(op.Shape(x), [axis])
    values, rows = op.node("TopK", x, n, outputs=2, axis=axis, largest=given.get("largest", 1))
    before = op.Concat(*(op.Slice(values, [0], [end], [axis]) for end in (1, -1)), axis=axis)
    ranks = op.CumSum(op.Cast(~op.Equal(values, before), to=INT64), axis)
    keys = op.Where(op.LessOrEqual(n, _LONGEST_STABLE), ranks * n + rows, ranks)
    _, order = op.node("TopK", keys, count, outputs=2, axis=axis, largest=0)
    for source, output in zip((values, rows), node.output, strict=True):
        op.node("GatherElements", source, order, outputs=[output], axis=axis)
