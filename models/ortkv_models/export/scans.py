"""Markers around a loop's body in a trace, and the pass that closes them into an ONNX `Scan`.

    h = State(zeros), r = Row(x)  ...body...  Last(h'), Stacked(y)  ->  Scan(zeros, x)

PyTorch's own `scan` would trace the body again, and allows it no views and no captured lengths.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor

_DOMAIN = "ortkv.scan"
_numbers = itertools.count()  # They keep markers that are alike from being merged.


class Markers:
    """Those of one loop."""

    def __init__(self, length: torch.SymInt) -> None:
        self.loop, self.length, self.has_rows = next(_numbers), length, False
        self._carried: list[Tensor] = []

    def state(self, first: Tensor) -> Tensor:
        return self._mark("State", [first], first.shape, slot=next(_numbers))

    def row(self, x: Tensor, axis: int) -> Tensor:
        if x.shape[axis] != self.length:
            x = x.narrow(axis, 0, self.length)
        self.has_rows = True
        return self._mark("Row", [x.movedim(axis, 0)], x.shape[:axis] + x.shape[axis + 1 :])

    def carry(self, states: Sequence[Tensor], nexts: Sequence[Tensor]) -> list[Tensor]:
        """Each state's last value. Every result reads them all, or unused ones would be dropped."""
        self._carried = [*states, *nexts]
        return [
            self._mark("Last", [x, *self._carried], x.shape, slot=slot)
            for slot, x in enumerate(nexts)
        ]

    def stacked(self, row: Tensor, axis: int) -> Tensor:
        rows = self._mark("Stacked", [row, *self._carried], (self.length, *row.shape))
        return rows.movedim(0, axis)

    def _mark(self, kind: str, inputs: list[Tensor], shape: Sequence[Any], **attrs: int) -> Tensor:
        name, like = f"{_DOMAIN}::{kind}", {"dtype": inputs[0].dtype, "shape": shape}
        return torch.onnx.ops.symbolic(
            name, inputs, {"loop": self.loop, **attrs}, version=1, **like
        )


def close_scans(model: ir.Model) -> None:
    """In a model with no unused nodes, so with no markers of trial turns."""
    graph = model.graph
    loops: dict[int, list[ir.Node]] = defaultdict(list)
    for node in graph:
        if node.domain == _DOMAIN:
            loops[node.attributes.get_int("loop", 0)].append(node)
    for markers in loops.values():
        _close(graph, markers)
    if loops:
        graph.sort()
        RemoveUnusedNodesPass()(model)


def _close(graph: ir.Graph, markers: list[ir.Node]) -> None:
    rows, lasts, stacks = (
        [n for n in markers if n.op_type == k] for k in ("Row", "Last", "Stacked")
    )
    carried = _operands([*lasts, *stacks][0])[1:]
    states, nexts = carried[: len(carried) // 2], carried[len(carried) // 2 :]
    starts = [*states, *(row.outputs[0] for row in rows)]
    body = _body(graph, starts, [*nexts, *(_operands(stack)[0] for stack in stacks)])
    given = [_operands(node)[0] for value in starts if (node := value.producer())]
    attrs: dict[str, Any] = {"body": body, "num_scan_inputs": len(rows)}
    scan = ir.node("Scan", given, attrs, num_outputs=len(body.outputs))
    scan.metadata_props.update(markers[0].metadata_props)
    graph.append(scan)
    results = [scan.outputs[last.attributes.get_int("slot", 0)] for last in lasts]
    results += scan.outputs[len(states) :]
    ends = [end.outputs[0] for end in (*lasts, *stacks)]
    ir.convenience.replace_nodes_and_values(graph, scan, [*lasts, *stacks], [], ends, results)


def _body(graph: ir.Graph, starts: list[ir.Value], ends: list[ir.Value]) -> ir.Graph:
    """Copies of the nodes between those values. What no turn changes stays outside."""
    inner = {value: _like(value) for value in starts}
    inputs, nodes, needed = [*inner.values()], [], _ancestors(ends, starts)
    for node in graph:
        if node in needed and any(value in inner for value in node.inputs):
            operands = [value and inner.get(value, value) for value in node.inputs]
            results = [_like(value) for value in node.outputs]
            attributes = node.attributes.values()
            nodes.append(ir.Node(node.domain, node.op_type, operands, attributes, outputs=results))
            inner.update(zip(node.outputs, results, strict=True))
    outputs = [_like(value, f"result {index}") for index, value in enumerate(ends)]
    for value, output in zip(ends, outputs, strict=True):
        nodes.append(ir.Node("", "Identity", [inner.get(value, value)], outputs=[output]))
    return ir.Graph(inputs, outputs, nodes=nodes, name="body")


def _operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def _ancestors(ends: list[ir.Value], starts: list[ir.Value]) -> set[ir.Node]:
    found, pending = set[ir.Node](), [*ends]
    while pending:
        node = (value := pending.pop()).producer()
        if node is not None and node not in found and value not in starts:
            found.add(node)
            pending += _operands(node)
    return found


def _like(value: ir.Value, role: str = "in a scan") -> ir.Value:
    return ir.Value(name=f"{value.name} {role}", type=value.type, shape=value.shape)
