"""`ortkv.Convolve`: the convolutions of a stream, which are short and have no padding."""

from onnx import FunctionProto

from ..ir import dims
from ..ir.build import op
from ..ir.graph import FLOAT, Node, Tensor, Type
from ..ir.registry import BODIES, RESULTS
from ..program import Program
from .functions import function
from .linear import is_stored
from .quantisers import is_dequantized

CONVOLVE = "ortkv::Convolve"


def use_convolve(program: Program) -> Program:
    """Conv(x, w, b, dilations=[d], pads=[0, 0])  ->  Convolve(x, w, b, dilation=d)"""
    return program.replacing(_convolved) if program.stream else program


def _convolved(y: Tensor) -> Tensor | None:
    if y.op != "Conv" or y.dtype != FLOAT or y.is_constant or len(y.known_shape or ()) != 3:
        return None
    attrs, (x, weights) = y.node.attrs, y.node.operands[:2]
    shape = dims.static(weights.known_shape)
    padded = any(attrs.get("pads", ())) or attrs.get("auto_pad", b"NOTSET").startswith(b"SAME")
    if padded or attrs.get("group", 1) != 1 or attrs.get("strides", (1,)) != (1,):
        return None
    if not shape or 0 in shape or not is_stored(weights) or is_dequantized(x):
        return None
    (dilation,) = attrs.get("dilations", (1,))
    return op(CONVOLVE, x, weights, y.node.optional(2), dilation=dilation)


def _span(node: Node) -> dims.Dim:
    return node.attrs["dilation"] * (node.operand(1).shape[2] - 1) + 1


@RESULTS.add(CONVOLVE)
def _result(node: Node) -> Type:
    batch, _, length = node.operand(0).shape
    rows = node.graph.lengths.maximum(length - _span(node) + 1, 0)
    return Type(FLOAT, (batch, node.operand(1).shape[0], rows))


@BODIES.add(CONVOLVE)
def _body(node: Node) -> FunctionProto:
    """Conv refuses an input that is too short for one result, so it gets more and they are cut."""
    dilation, span, biased = node.attrs["dilation"], _span(node), bool(node.optional(2))
    text = f"""
        more = Conv <dilations = [{dilation}], pads = [0, {span}]> (X, W{", bias" * biased})
        end = Constant <value = int64[1] {{{-span}}}> ()
        Y = Slice (more, zero, end, two)
    """
    case = (f"{dilation}", f"{span}", *["bias"] * biased)
    return function("Convolve <dilation> (X, W, bias)", text, case, node.graph.opset)
