"""Passes that keep ONNX Runtime rounding as it did in the original.

In exact arithmetic they change nothing, so they run last, or other passes would undo them.
"""

from collections.abc import Callable, Container, Sequence

from onnx import TensorProto

from ..ir.attributes import split_op
from ..ir.build import cast, op, remake
from ..ir.graph import FLOAT, VIEWS, Node, Tensor, Type
from ..ir.rewrite import Rewrite
from ..ir.topology import Topology
from ..program import Program

_HALF = TensorProto.FLOAT16


def widen_float16_views(program: Program) -> Program:
    """Do in float32 the float16 views that lead to or from the cache, or into a MatMul.

    concat(Cast(cache, float16), k)  ->  Cast(concat(cache, Cast(k, float32)), float16)

    The CPU provider keeps float16 arithmetic in float32, but a view stores its result, so a value
    that the original never stored might overflow. It can also crash as it fuses a float16 Transpose
    with a MatMul.
    """
    return program.rewritten(lambda roots: _with_wide_views(roots, program.cache))


def _with_wide_views(roots: list[Tensor], cache: Container[Tensor]) -> list[Tensor]:
    def is_cached(x: Tensor) -> bool:
        if x.op != "Cast" or x.source.dtype != FLOAT:
            return False
        return (x.source.source if x.source.op == "slice" else x.source) in cache  # its rows in use

    def as_float(x: Tensor) -> Tensor:
        return floats.get(x) or (rewrite[x.source] if is_cached(x) else cast(rewrite[x], FLOAT))

    def visit(node: Node, remade: Sequence[Tensor]) -> Sequence[Tensor]:
        if (x := node.outputs[0]) in wide:
            floats[x] = remake(node, [*map(as_float, node.operands)], rewrite.lengths)[0]
            return [_narrowed(floats[x])]
        return [floats[x.source]] if _widens(node) and x.source in wide else remade

    wide, floats = _views_beside_floats(Topology(roots).nodes, is_cached), dict[Tensor, Tensor]()
    rewrite = Rewrite()
    return rewrite.run(roots, visit) if wide else roots


def _views_beside_floats(nodes: Sequence[Node], is_cached: Callable[[Tensor], bool]) -> set[Tensor]:
    halves = [n.outputs[0] for n in nodes if n.op in VIEWS and n.outputs[0].dtype == _HALF]
    views = {x for x in halves if not x.is_constant}
    wide: set[Tensor] = set()
    for x in halves:
        if any(operand in wide or is_cached(operand) for operand in x.node.operands):
            wide.add(x)
    for node in reversed(nodes if views else ()):
        if node.op == "MatMul":
            wide.update(x for x in node.operands if x in views and x.op == "transpose")
        if node.outputs[0] in wide or _widens(node):
            wide.update(views.intersection(node.operands))
    return wide


def _widens(node: Node) -> bool:
    return node.op == "Cast" and node.outputs[0].dtype == FLOAT


def _narrowed(x: Tensor) -> Tensor:
    """Not `cast`, which would move it back before a repeat."""
    return x.graph.add(Node(x.graph, "Cast", (x,), {"to": _HALF}), [Type(_HALF, x.shape)])[0]


def keep_quantizers_apart(program: Program) -> Program:
    """Sinking brings two pairs together where a concat stood between them.

    Quantize(Dequantize(Quantize(x)))  ->  Quantize(Concat(Dequantize(Quantize(x))))

    ONNX Runtime would merge them into one pair, with a scale that is neither's.
    """
    return program.replacing(_apart)


def _apart(result: Tensor) -> Tensor | None:
    x = result
    for name in ("QuantizeLinear", "DequantizeLinear", "QuantizeLinear"):
        if split_op(x.op)[1] != name or not x.known_shape:
            return None
        x = x.source
    return remake(result.node, [op("Concat", result.source, axis=0), *result.node.inputs[1:]])[0]


def cast_before_transposing(program: Program) -> Program:
    """ONNX Runtime swaps the two itself to fuse the product, and can then not load the graph.

    MatMul(Cast(transpose(x)), w)  ->  MatMul(transpose(Cast(x)), w)
    """

    def swapped(x: Tensor) -> Tensor:
        if x.op != "Cast" or x.source.op != "transpose":
            return x
        return remake(x.source.node, [cast(x.source.source, x.dtype)])[0]

    return program.replacing(
        lambda x: remake(x.node, [*map(swapped, x.node.operands)])[0] if x.op == "MatMul" else None
    )
