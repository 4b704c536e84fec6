"""Counting the work and memory of a graph at given lengths."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ..core import dims
from ..core.dims import Atom, Dim
from ..core.graph import Node, Tensor
from ..core.infer import label_lengths
from ..core.weights import byte_count


def _contrib(names: str) -> list[str]:
    return [f"com.microsoft::{name}" for name in names.split()]


# With the position of the weight.
_CONVOLUTIONS = {
    **dict.fromkeys(["Conv", "ConvTranspose", "ConvInteger", *_contrib("FusedConv")], 1),
    "QLinearConv": 3,
}
_MATMULS = {
    *("MatMul", "MatMulInteger", "QLinearMatMul"),
    *_contrib("MatMulNBits MatMulBnb4 MatMulInteger16 MatMulIntegerToFloat DynamicQuantizeMatMul"),
}
_BY_LABELS = {"Gemm", "Einsum", *_contrib("FusedMatMul TransposeMatMul FusedGemm")}
_QUANTIZED_GEMM = "com.microsoft::QGemm"
_ATTENTIONS = {"attention", "Attention", *_contrib("MultiHeadAttention GroupQueryAttention")}
_PRODUCTS = {*_CONVOLUTIONS, *_MATMULS, *_BY_LABELS, _QUANTIZED_GEMM, *_ATTENTIONS}


def is_product(node: Node) -> bool:
    return node.op in _PRODUCTS


def _flops(node: Node) -> Dim:
    tensors = (*node.operands, node.outputs[0])
    if (
        not is_product(node)
        or not node.outputs[0].varies
        or any(t.known_shape is None for t in tensors)
    ):
        return 0
    entries = dims.product(node.outputs[0].shape)
    if node.op in _MATMULS:
        return 2 * entries * node.operand(0).shape[-1]
    if node.op == _QUANTIZED_GEMM:
        return 2 * entries * node.operand(0).shape[0 if node.attrs.get("transA") else 1]
    if node.op in _CONVOLUTIONS:
        per_entry = dims.product(node.operand(_CONVOLUTIONS[node.op]).shape[1:])
        return 2 * per_entry * (dims.product(node.operand(0).shape) if "Tr" in node.op else entries)
    if node.op in _ATTENTIONS:
        keys = node.optional(1) or node.operand(0)
        return 2 * (entries + dims.product(node.operand(0).shape)) * keys.shape[-2]
    return 2 * dims.product(label_lengths(node).values())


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

    def bytes(self, tensor: Tensor) -> int:
        if not tensor.dtype or tensor.known_shape is None:
            return 0
        return byte_count(tensor.dtype, self.value(dims.product(tensor.shape)))
