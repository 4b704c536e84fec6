"""Work around ONNX Runtime: keep it rounding as it did in the original, and off empty inputs.

In exact arithmetic nothing changes, so this runs last, or the other passes would undo it.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnx import TensorProto

from ..core import dims, views
from ..core.attributes import split_op
from ..core.build import cast, op, remake
from ..core.graph import FLOAT, Node, Tensor, Type
from ..core.lengths import OLD_ROWS
from ..core.marks import window
from ..core.rewrite import Rewrite
from ..core.topology import Topology

_VIEWS = ("reshape", "transpose", "slice", "concat", "repeat", "barrier")
_HALF = TensorProto.FLOAT16


def work_around_quirks(roots: Sequence[Tensor]) -> list[Tensor]:
    nodes = Topology(roots).nodes
    wide = _views_beside_floats(nodes)
    if not wide and not any(_requantizes(node) or _empty_axes(node) for node in nodes):
        return list(roots)
    rewrite = Rewrite()
    floats: dict[Tensor, Tensor] = {}

    def as_float(x: Tensor) -> Tensor:
        return floats.get(x) or (rewrite[x.source] if _is_cached(x) else cast(rewrite[x], FLOAT))

    for node in nodes:
        inputs, x = rewrite.inputs(node), node.outputs[0]
        if x in wide:
            floats[x] = remake(node, [*map(as_float, node.operands)], rewrite.lengths)[0]
            rewrite.record(node, [_narrowed(floats[x])])
        elif _widens(node) and x.source in wide:
            rewrite.record(node, [floats[x.source]])
        elif _requantizes(node):
            # ONNX Runtime would merge the two pairs into one, with a scale that is neither's.
            apart = op("Concat", inputs[0], axis=0)
            rewrite.record(node, remake(node, [apart, *inputs[1:]]))
        elif axes := _empty_axes(node):
            rewrite.record(node, [_with_spare_rows(rewrite.remake(node)[0], axes)])
        else:
            rewrite.record(node, rewrite.remake(node))
    return [rewrite[tensor] for tensor in roots]


def _views_beside_floats(nodes: Sequence[Node]) -> set[Tensor]:
    """The float16 views that lead to or from the cache, and so are better done in float32.

    On the CPU, ONNX Runtime keeps float16 arithmetic in float32, but a view stores its result.
    A value that the original never stored might overflow there.

    So is a transpose that a MatMul reads: in float16, ONNX Runtime can crash as it fuses the two.
    """
    halves = [n.outputs[0] for n in nodes if n.op in _VIEWS and n.outputs[0].dtype == _HALF]
    views = {x for x in halves if x.varies}
    wide: set[Tensor] = set()
    for x in halves:
        if any(operand in wide or _is_cached(operand) for operand in x.node.operands):
            wide.add(x)
    for node in reversed(nodes if views else ()):
        if node.op == "MatMul":
            wide.update(x for x in node.operands if x in views and x.op == "transpose")
        if node.outputs[0] in wide or _widens(node):
            wide.update(views.intersection(node.operands))
    return wide


def _widens(node: Node) -> bool:
    return node.op == "Cast" and node.outputs[0].dtype == FLOAT


def _is_cached(x: Tensor) -> bool:
    if x.op != "Cast" or x.source.dtype != FLOAT:
        return False
    held = x.source.source if x.source.op == "slice" else x.source  # the rows in use of a buffer
    return held.op == "input" and held.node.attrs["name"] == "cache"


def _narrowed(x: Tensor) -> Tensor:
    """Not `cast`, which would move it back before a repeat."""
    return x.graph.add(Node(x.graph, "Cast", (x,), {"to": _HALF}), [Type(_HALF, x.shape)])[0]


def _requantizes(node: Node) -> bool:
    """Sinking brings two pairs together where a Concat stood between them."""
    x = node.outputs[0]
    for name in ("QuantizeLinear", "DequantizeLinear", "QuantizeLinear"):
        if split_op(x.op)[1] != name or not x.known_shape:
            return False
        x = x.source
    return True


def _empty_axes(node: Node) -> list[int]:
    """The axes of a convolution over earlier rows, which a first step does not have."""
    x = node.outputs[0]
    if node.op != "Conv" or x.on_queries or node.attrs.get("auto_pad", b"NOTSET") != b"NOTSET":
        return []
    return [
        axis
        for axis, dim in enumerate(x.known_shape or ())
        if axis > 1 and node.graph.lengths.varies(dim) & OLD_ROWS and not dims.nonnegative(dim - 1)
    ]


def _with_spare_rows(x: Tensor, axes: Sequence[int]) -> Tensor:
    """ONNX Runtime refuses a convolution with no rows, so pad it and drop the extra ones."""
    count, attrs = x.rank - 2, x.node.attrs
    pads = list(attrs.get("pads", (0,) * 2 * count))
    for axis in axes:
        pads[count + axis - 2] += 1
    result = op("Conv", *x.node.inputs, **{**attrs, "pads": tuple(pads)})
    for axis in axes:
        result = views.slice_(result, window(axis, 0, x.shape[axis]))
    return result
