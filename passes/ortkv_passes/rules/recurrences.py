"""Operators that go forwards through rows with a state, and so can stop and go on later.

An entry here is all that a cache of anchors, a growing cache and a stream need of one.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..ir import views
from ..ir.attributes import Note
from ..ir.build import build
from ..ir.constants import as_list
from ..ir.graph import Node, Tensor
from ..ir.registry import Registry
from .scans import counts


class Recurrence(NamedTuple):
    node: Node
    rows: Mapping[int, int]  # the axis of time, by operand
    results: Mapping[int, int]  # and by output
    firsts: Mapping[int, Tensor]  # the first states by operand, which end as the other outputs
    others: Mapping[int, Tensor | None]  # the remaining operands

    @property
    def lasts(self) -> list[int]:
        """The output of each state."""
        return [i for i in range(len(self.results) + len(self.firsts)) if i not in self.results]

    def run(self, rows: Mapping[int, Tensor], states: Sequence[Tensor]) -> Sequence[Tensor]:
        """All the outputs, on these rows and from these states."""
        given = {**self.others, **rows, **dict(zip(self.firsts, states, strict=True))}
        inputs = [given.get(index) for index in range(max(given) + 1)]
        attrs = {name: value for name, value in self.node.attrs.items() if name != Note.UNUSED}
        return build(self.node.graph, self.node.op, inputs, attrs, len(self.results) + len(states))


RECURRENCES = Registry[Recurrence | None]()


def recurrence(node: Node) -> Recurrence | None:
    is_ranked = all(x.known_shape is not None for x in (*node.operands, *node.outputs))
    return RECURRENCES[node.op](node) if is_ranked and node.op in RECURRENCES else None


def _but(node: Node, *left_out: int) -> dict[int, Tensor | None]:
    return {index: x for index, x in enumerate(node.inputs) if index not in left_out}


@RECURRENCES.add("GRU LSTM RNN")
def _recurrent_layer(node: Node) -> Recurrence | None:
    if node.attrs.get("direction", b"forward") != b"forward" or node.attrs.get("layout"):
        return None
    lengths, states = node.optional(4), (5, 6) if node.op == "LSTM" else (5,)
    if lengths and {*(as_list(views.unbroadcast(lengths, 0)) or ())} != {node.operand(0).shape[0]}:
        return None
    x = node.operand(0)
    zeros = views.full(node.graph, 0, x.dtype, (1, x.shape[1], node.operand(2).shape[2]))
    firsts = {index: node.optional(index) or zeros for index in states}
    return Recurrence(node, {0: 0}, {0: 0}, firsts, _but(node, 0, 4, *states))


@RECURRENCES.add("Scan")
def _scan(node: Node) -> Recurrence | None:
    backwards = [node.attrs.get(f"scan_{side}_directions", ()) for side in ("input", "output")]
    body = node.attrs.get(Note.BODY)
    if body is None or any(map(any, backwards)) or len(body.outputs) != node.output_count:
        return None
    states, scanned = counts(node)
    firsts = dict(enumerate(node.operands[:states]))
    rows = dict.fromkeys(range(states, states + scanned), 0)
    results = dict.fromkeys(range(states, node.output_count), 0)
    return Recurrence(node, rows, results, firsts, _but(node, *firsts, *rows))


@RECURRENCES.add("LinearAttention com.microsoft::LinearAttention")
def _linear_attention(node: Node) -> Recurrence | None:
    if node.axes is None or node.output_count != 2:
        return None
    last = node.outputs[1]
    first = node.optional(3) or views.full(node.graph, 0, last.dtype, last.shape)
    rows = {index: 1 for index in _but(node, 3) if node.inputs[index]}
    return Recurrence(node, rows, {0: 1}, {3: first}, {})
