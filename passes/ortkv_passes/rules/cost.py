"""Counting the work and memory of a graph at given lengths.

Work is counted from the operands where that is possible: the result of an operator that ONNX has
no schema for may have unknown lengths.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..ir import dims
from ..ir.attributes import split_op
from ..ir.dims import Atom, Dim
from ..ir.graph import LEAVES, Node, Tensor
from ..ir.infer import label_lengths
from ..ir.registry import Registry
from ..ir.weights import byte_count

MULTIPLICATIONS = Registry[Dim]()
# Other work is counted in steps: one is an Add's, for one entry. The default is one for each
# entry of a node's largest tensor. In a step's time a matrix product does about this many FLOPs.
OTHER_STEPS = Registry[Dim]()
_FLOPS_IN_A_STEP = 32
_STEPS_FOR_A_ROW = 24  # to start on one, where a kernel goes by rows
_FREE = (*LEAVES, "reshape", "barrier", "Shape", "Size")


def _counts(standard: str = "", contrib: str = "") -> Callable[..., Any]:
    return MULTIPLICATIONS.add(" com.microsoft::".join([standard, *contrib.split()]))


def entries(x: Tensor) -> Dim:
    return dims.product(x.shape)


@_counts(
    "MatMul MatMulInteger QLinearMatMul",
    contrib="MatMulInteger16 MatMulIntegerToFloat DynamicQuantizeMatMul GemmFastGelu",
)
def _matmul(node: Node) -> Dim:
    a, b = node.operand(0), node.operand(3 if node.op == "QLinearMatMul" else 1)
    return entries(a) * b.shape[1] if b.rank == 2 else entries(node.outputs[0]) * a.shape[-1]


@_counts(contrib="MatMulNBits MatMulBnb4")
def _packed_matmul(node: Node) -> Dim:
    return entries(node.operand(0)) * node.attrs["N"]


@_counts("Gemm", contrib="FusedGemm GemmFloat8 QGemm")
def _gemm(node: Node) -> Dim:
    b = node.operand(3 if node.op == "com.microsoft::QGemm" else 1)
    return entries(node.operand(0)) * b.shape[0 if node.attrs.get("transB") else 1]


@_counts("Einsum", contrib="FusedMatMul TransposeMatMul CDist")
def _by_labels(node: Node) -> Dim:
    if node.axes is None:
        return entries(node.outputs[0]) * dims.product(node.operand(0).shape[-1:])
    return dims.product(label_lengths(node).values())


@_counts("Conv ConvInteger QLinearConv", contrib="FusedConv NhwcConv NhwcFusedConv QLinearConv")
@_counts("com.microsoft.nchwc::Conv")
def _convolution(node: Node) -> Dim:
    weight = node.operand(3 if split_op(node.op)[1] == "QLinearConv" else 1)
    return entries(node.outputs[0]) * dims.product(weight.shape[1:])


@_counts("ConvTranspose", contrib="ConvTransposeWithDynamicPads")
def _transposed_convolution(node: Node) -> Dim:
    return entries(node.operand(0)) * dims.product(node.operand(1).shape[1:])


@_counts("GRU LSTM RNN", contrib="DynamicQuantizeLSTM")
def _recurrent(node: Node) -> Dim:
    weights = entries(node.operand(1)) + entries(node.operand(2))
    return dims.product(node.operand(0).shape[:2]) * weights


@_counts("Attention", contrib="MultiHeadAttention GroupQueryAttention")
def _attention(node: Node) -> Dim:
    queries, keys = node.operand(0), node.optional(1)
    if keys is not None:
        return 2 * entries(queries) * keys.shape[2 if keys.rank == 4 else 1]
    heads = node.attrs["num_heads"]  # one operand holds the queries, keys and values
    packed = heads + 2 * node.attrs.get("kv_num_heads", heads)
    return 2 * dims.floor_divide(entries(queries) * heads, packed) * queries.shape[1]


@_counts(contrib="Attention QAttention")
def _projection_and_attention(node: Node) -> Dim:
    x, width = node.operand(0), node.operand(1).shape[1]
    scores = dims.product(x.shape[:2]) * x.shape[1]
    return entries(x) * width + 2 * scores * dims.floor_divide(width, 3)


@_counts(contrib="MoE")
def _experts(node: Node) -> Dim:
    weights = [x for index in (2, 4, 6) if (x := node.optional(index))]
    rows = dims.product(node.operand(0).shape[:-1]) * node.attrs.get("k", 1)
    return rows * dims.total(dims.product(x.shape[1:]) for x in weights)


def is_product(node: Node) -> bool:
    return node.op in MULTIPLICATIONS


def _flops(node: Node) -> Dim:
    if not is_product(node) or node.outputs[0].is_constant:
        return 0
    if any(tensor.known_shape is None for tensor in (*node.operands, node.outputs[0])):
        return 0
    return 2 * MULTIPLICATIONS[node.op](node)


@OTHER_STEPS.add("slice Slice Gather GatherElements GatherND GridSample")
def _reading_part(node: Node) -> Dim:
    return entries(node.outputs[0])


@OTHER_STEPS.add("TopK Softmax LogSoftmax LayerNormalization")
def _several_passes(node: Node) -> Dim:
    return 3 * entries(node.operand(0))


def _goes_by_rows(node: Node, largest: Tensor) -> bool:
    """It broadcasts more than a scalar, or reduces."""
    if node.axes is None or not node.axes.broadcasts:
        return node.op.startswith(("Reduce", "Arg"))
    return any(entries(x) not in (1, entries(largest)) for x in node.operands)


class Costs:
    def __init__(self, lengths: Mapping[Atom, Dim], default: int = 1024) -> None:
        self._lengths, self._default = lengths, default

    def value(self, dim: Dim) -> int:
        values = {atom: self._lengths.get(atom, self._default) for atom in dims.leaves(dim)}
        number = dims.substitute(dim, values)
        return max(number, 0) if isinstance(number, int) else 0

    def flops(self, nodes: Iterable[Node]) -> int:
        """Of matrix products, convolutions and attention."""
        return sum(self.value(_flops(node)) for node in nodes)

    def other_work(self, nodes: Iterable[Node]) -> int:
        """Of all else, as the FLOPs that a matrix product would do in the same time."""
        return _FLOPS_IN_A_STEP * sum(map(self._steps, nodes))

    def _steps(self, node: Node) -> int:
        tensors = [*node.operands, *node.outputs]
        if node.outputs[0].is_constant or any(x.known_shape is None for x in tensors):
            return 0
        if node.op in OTHER_STEPS:
            return self.value(OTHER_STEPS[node.op](node))
        if is_product(node) or node.op in _FREE:
            return 0
        computed = (x for x in tensors if not x.is_constant)
        largest = max(computed, key=lambda x: self.value(entries(x)))
        rows = dims.product(largest.shape[:-1]) if _goes_by_rows(node, largest) else 0
        return self.value(entries(largest) + _STEPS_FOR_A_ROW * rows)

    def bytes(self, tensor: Tensor) -> int:
        if not tensor.dtype or tensor.known_shape is None:
            return 0
        return byte_count(tensor.dtype, self.value(dims.product(tensor.shape)))
