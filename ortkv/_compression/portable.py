"""Respells a compression graph for runtimes that stray from ONNX's specification."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper

_LONGEST_STABLE = 46340  # OpenVINO computes int64 as int32, and a sort key reaches its square.


def portable(model: onnx.ModelProto) -> onnx.ModelProto:
    model = onnx.inliner.inline_local_functions(model)
    del model.opset_import[1:]
    _respell(model.graph)
    return model


def _respell(graph: onnx.GraphProto) -> None:
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _respell(attribute.g)
        added = _Nodes(nodes, next(filter(None, node.output)))
        if node.op_type == "TopK":
            _stable_top(added, node)
            continue
        if node.op_type == "Loop" and not node.input[1]:
            node.input[1] = added.constant(True)  # The reference evaluator takes none for false.
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)


class _Nodes:
    """Appends nodes whose outputs are named after `stem`."""

    def __init__(self, nodes: list[onnx.NodeProto], stem: str) -> None:
        self._nodes, self._stem = nodes, stem

    def __call__(self, kind: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"{self._stem}/{len(self._nodes)}"
        outputs = [output, f"{output}/rows"] if kind == "TopK" else [output]
        self._nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return output

    def constant(self, value: object) -> str:
        return self("Constant", value=numpy_helper.from_array(np.array(value)))


def _stable_top(add: _Nodes, node: onnx.NodeProto) -> None:
    """A tie must go to the lower row, which OpenVINO's TopK ignores. Two twins always tie."""
    given = {attribute.name: attribute.i for attribute in node.attribute}
    (x, count), axis = node.input, given.get("axis", -1)
    zero, one, last, axes = (add.constant(np.array([n], np.int64)) for n in (0, 1, -1, axis))
    n = add("Gather", add("Shape", x), axes)
    values = add("TopK", x, n, axis=axis, largest=given.get("largest", 1))
    rows = f"{values}/rows"
    before = add(
        "Concat", *(add("Slice", values, zero, end, axes) for end in (one, last)), axis=axis
    )
    differs = add("Cast", add("Not", add("Equal", values, before)), to=onnx.TensorProto.INT64)
    ranks = add("CumSum", differs, add.constant(np.int64(axis)))
    fits = add("LessOrEqual", n, add.constant(np.int64(_LONGEST_STABLE)))
    keys = add("Where", fits, add("Add", add("Mul", ranks, n), rows), ranks)
    order = f"{add('TopK', keys, count, axis=axis, largest=0)}/rows"
    for source, output in zip((values, rows), node.output, strict=True):
        add("GatherElements", source, order, output=output, axis=axis)
