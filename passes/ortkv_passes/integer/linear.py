"""`ortkv.IntegerLinear`: a `Linear` whose weights are stored as integers."""

from collections.abc import Sequence

from onnx import FunctionProto, NodeProto, helper

from ..ops.activations import Activation
from ..ops.functions import DOMAIN, function
from ..ops.linear import EPILOGUE, epilogue_text
from .weights import BITS, BLOCK

_SIGNATURE = (
    "IntegerLinear <activation, bits, depth> (X, W, scales, blocks, bias, factor, residual)"
)


def integer_linear(
    node: NodeProto, shape: tuple[int, int], precision: str, stored: Sequence[str], opset: int
) -> tuple[NodeProto, FunctionProto]:
    """The node that replaces a Linear with weights [K, N], and its function.

    `stored` names the initializers that hold what `rounded_weights` gave.
    """
    bits, added = BITS[precision], node.input[2:]
    activation = Activation(next((a.i for a in node.attribute if a.name == "activation"), 0))
    present = [port for port, name in zip(EPILOGUE, added, strict=False) if name]
    text = _product_text(bits) + epilogue_text(activation, present)
    body = function(_SIGNATURE, text, (precision, activation.name.lower(), *present), opset)
    replacement = helper.make_node(
        body.name,
        [node.input[0], *[*stored, ""][:3], *added],
        node.output,
        node.name,
        domain=DOMAIN,
        overload=body.overload,
        activation=int(activation),
        bits=bits,
        depth=shape[0],
    )
    return replacement, body


def _product_text(bits: int) -> str:
    """Widens the weights, which a runtime does once, and multiplies in float32."""
    return f"""
        words = Cast <to = 1> (W)
        sixteen = Constant <value = float {{16}}> ()
        sixteenths = Div (words, sixteen)
        high = Floor (sixteenths)
        carried = Mul (high, sixteen)
        low = Sub (words, carried)
        halves = Concat <axis = 3> (low, high)
        integers = Transpose <perm = [1, 3, 0, 2]> ({"halves" if bits == 4 else "words"})

        block_shape = Constant <value = int64[4] {{-1, {BLOCK}, 0, 0}}> ()
        blocked = Reshape (integers, block_shape)
        wide_pairs = Cast <to = 1> (blocks)
        pairs = Transpose <perm = [1, 3, 0, 2]> (wide_pairs)
        steps = Gather <axis = 1> (pairs, zero)
        stored_zeros = Gather <axis = 1> (pairs, one)
        zero_unit = Constant <value = float {{{2**bits / 256}}}> ()
        zeros = Mul (stored_zeros, zero_unit)
        centred = Sub (blocked, zeros)
        stepped = Mul (centred, steps)

        padded = Flatten <axis = 2> ({"integers" if bits == 16 else "stepped"})
        input_count = Constant <value_int: int = @depth> ()
        k = Reshape (input_count, one)
        n = Shape (scales)
        corner = Constant <value = int64[2] {{0, 0}}> ()
        ends = Concat <axis = 0> (k, n)
        unscaled = Slice (padded, corner, ends)
        weights = Mul (unscaled, scales)
        product = MatMul (X, weights)
    """
