"""Find the cache's key and value pairs, and write the query graph that takes them compressed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..core import dims, views
from ..core.build import op
from ..core.constants import integers
from ..core.dims import Atom, Dim
from ..core.graph import FLOAT, INT64, Node, Tensor, Type
from ..core.lengths import ANCHORS, OLD_ROWS
from ..core.marks import window, with_length
from ..core.rewrite import Rewrite
from ..core.topology import Topology
from .cut import Cut
from .grow import control
from .lower import CACHED_ATTENTION, cached_attention

_BIAS, _NEW_KEYS, _LENGTH = 3, 4, 6


@dataclass
class Pair:
    keys: Tensor
    values: Tensor
    readers: list[Node]
    growing: bool
    key_bias: Tensor | None = None
    positions: Tensor | None = None
    log_counts: Tensor | None = None
    queries: Tensor | None = None
    bias: Tensor | None = None

    @property
    def ordered(self) -> bool:
        return any(node.optional(_NEW_KEYS) for node in self.readers) or self.growing


def find_pairs(topology: Topology, cut: Cut) -> list[Pair]:
    """Keys and values that nothing but attention reads, and always together."""
    pairs: dict[Tensor, Pair] = {}
    for node in topology.nodes:
        if node.op != CACHED_ATTENTION:
            continue
        keys, values = node.operand(1), node.operand(2)
        if keys in pairs or keys is values or keys not in cut.slots or values not in cut.slots:
            continue
        readers = topology.readers(keys)
        together = readers == topology.readers(values) and all(
            reader.op == CACHED_ATTENTION
            and reader.inputs[1:3] == (keys, values)
            and reader.inputs.count(keys) == reader.inputs.count(values) == 1
            and reader.attrs["scale"] == node.attrs["scale"]
            for reader in readers
        )
        if together and keys not in topology.outputs and values not in topology.outputs:
            pairs[keys] = Pair(keys, values, readers, cut.slots[keys].rows is not None)
    return list(pairs.values())


def compressed_variant(roots: Sequence[Tensor], pairs: Sequence[Pair], cut: Cut) -> list[Tensor]:
    """Each key brings its original position, for masks and biases, and the log of its weight."""
    graph = roots[0].graph
    held: Dim = 0
    if growing := [pair for pair in pairs if pair.growing]:
        count = control(graph, cut, "held", growing[0].keys.shape[2])
        graph.lengths.declare(atom := Atom("the held rows"), count, None, OLD_ROWS)
        held = dims.of(atom)
    owners = {node: pair for pair in pairs for node in pair.readers}
    for pair in pairs:
        kind = (*pair.keys.shape[:2], None)
        if any(node.optional(_BIAS) for node in pair.readers):
            pair.positions = graph.input("positions", Type(INT64, kind), ANCHORS)
        if not pair.growing:
            kind = pair.positions.shape if pair.positions else kind
            pair.log_counts = graph.input("log_counts", Type(FLOAT, kind), ANCHORS)

    def visit(node: Node, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if node not in owners:
            return outputs
        pair, remade = owners[node], outputs[0].node
        operands = [remade.optional(index) for index in range(_LENGTH + 1)]
        bias = operands[_BIAS]
        if bias in cut.slots and bias and bias.shape[2] == 1 and not operands[_NEW_KEYS]:
            pair.key_bias = bias
        operands[_BIAS] = _compressed_bias(pair, remade, held)
        if pair.growing:
            operands[_LENGTH] = integers(graph, held)
        _expose(pair, remade.operand(0), bias and operands[_BIAS])
        return [cached_attention(operands, node.attrs["scale"])]

    return Rewrite().run(roots, visit)


def _expose(pair: Pair, queries: Tensor, bias: Tensor | None) -> None:
    """What policies may look at. An output stays in memory, so the bias gives only its last row."""
    if pair.queries is None:
        pair.queries = queries
        pair.bias = bias and views.slice_(bias, window(2, bias.shape[2] - 1, bias.shape[2]))
    elif not pair.ordered and with_length(queries.shape, 1, 1) == with_length(
        pair.queries.shape, 1, 1
    ):
        pair.queries = views.concat([pair.queries, queries], 1)


def _compressed_bias(pair: Pair, node: Node, held: Dim) -> Tensor | None:
    (batch, _, heads, _), bias, new = (
        node.operand(0).shape,
        node.optional(_BIAS),
        node.optional(_NEW_KEYS),
    )

    def per_query_head(x: Tensor) -> Tensor:
        x = views.slice_(x, window(2, 0, held)) if pair.growing else x
        x = views.reshape(x, (*x.shape[:2], 1, x.shape[2]))
        return views.repeat(x, 1, x.shape[1], dims.floor_divide(heads, x.shape[1]))

    old = pair.log_counts and per_query_head(pair.log_counts)
    if bias is not None and pair.positions is not None:
        length = node.optional(_LENGTH)
        original = length.node.attrs["entries"][0] if length else pair.keys.shape[2]
        bias = views.broadcast(bias, (*bias.shape[:3], original + (new.shape[2] if new else 0)))
        front = (batch, heads, bias.shape[2])
        positions = per_query_head(pair.positions)
        positions = views.broadcast(positions, (*front, positions.shape[3]))
        table = views.broadcast(views.slice_(bias, window(3, 0, original)), (*front, original))
        gathered = op("GatherElements", table, positions, axis=3)
        old = op("Add", gathered, old) if old else gathered
    if old is None or new is None:
        return old
    count = new.shape[2]
    fresh = views.full(node.graph, 0, FLOAT, (1, 1, 1, count))
    if bias is not None:
        fresh = views.slice_(bias, window(3, bias.shape[3] - count, bias.shape[3]))
    return views.concat([old, views.broadcast(fresh, (*old.shape[:3], count))], 3)
