"""Reads the joins that fused attention operators hide. Only shapes are right, never values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnx import NodeProto

from ..frontend import respell_fused, respell_grouped
from ..frontend.read_nodes import NodeReader, Scope
from ..frontend.respell import Result
from ..ir import views
from ..ir.constants import as_list
from ..ir.graph import Node, Tensor
from ..ir.protos import all_nodes, op_name
from ..ir.source import Source

_SIZES = ("num_heads", "q_num_heads", "kv_num_heads", "qkv_hidden_sizes")


class _Fused(NamedTuple):
    """Positions among an operator's inputs. The outputs after its first are the presents."""

    spell: Callable[[Node], Result]
    pasts: Sequence[int]
    masks: Sequence[int]  # their last axis has all rows
    total: int | None = None  # it holds the number of all rows
    positions: int | None = None


_FUSED = {
    "Attention": _Fused(respell_fused.standard_attention, [4, 5], [3]),
    "com.microsoft::Attention": _Fused(respell_fused.packed_attention, [4], [3, 5]),
    "com.microsoft::MultiHeadAttention": _Fused(respell_fused.multi_head_attention, [6, 7], [4, 5]),
    "com.microsoft::GroupQueryAttention": _Fused(respell_grouped.grouped, [3, 4], [10], 6, 9),
}


class PastReader(NodeReader):
    def _read(self, proto: NodeProto, scope: Scope) -> Sequence[Tensor]:
        outputs = super()._read(proto, scope)
        node = outputs[0].node
        if node.op != op_name(proto) or node.op not in _FUSED:
            return outputs
        ranked = all(x.known_shape is not None for x in node.operands)
        return (ranked and _joined(node, _FUSED[node.op])) or outputs


def capacities(source: Source) -> dict[str, int]:
    """Pasts that an operator slides through by itself. Each must have a window's rows at first."""
    found: dict[str, int] = {}
    for node in all_nodes(source.nodes):
        attrs = {attribute.name: attribute.i for attribute in node.attribute}
        if (fused := _FUSED.get(op_name(node))) and attrs.get("sliding_window_cache"):
            names = (name for index, name in enumerate(node.input) if index in fused.pasts)
            found |= {name: attrs.get("local_window_size", 0) for name in names}
    return found


def _joined(node: Node, fused: _Fused) -> list[Tensor] | None:
    pasts = [x for index in fused.pasts if (x := node.optional(index))]
    if len(pasts) != len(fused.pasts) or node.output_count != 1 + len(pasts):
        return None
    sizes = {name: value for name, value in node.attrs.items() if name in _SIZES}
    spelled = fused.spell(replace(node, inputs=node.inputs[:3], attrs=sizes))
    if not isinstance(spelled, Sequence):
        return None
    result, *rows = spelled
    presents = [views.concat(pair, pair[0].rank - 2) for pair in zip(pasts, rows, strict=True)]
    masks = [x for index in fused.masks if (x := node.optional(index)) and x.rank > 1]
    totals = [presents[-1].shape[-2], *(x.shape[-1] for x in masks if x.shape[-1] != 1)]
    totals += (as_list(node.optional(fused.total)) or []) if fused.total else []
    for total in totals:
        node.graph.lengths.equate(total, presents[0].shape[-2])
    if fused.positions and (positions := node.optional(fused.positions)):
        node.graph.lengths.equate(positions.shape[-1], rows[0].shape[-2])
    return [result, *presents]
