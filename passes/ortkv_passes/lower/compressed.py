"""The query graph for a cache whose attention keys and values have been compressed."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from ortkv_format import manifest as schema

from ..ir import dims, views
from ..ir.build import op
from ..ir.constants import integers
from ..ir.dims import Atom, Dim
from ..ir.graph import FLOAT, INT64, Measure, Node, Tensor, Type
from ..ir.marks import window, with_length
from ..ir.rewrite import Rewrite
from ..ir.stage import Stage, known_at
from ..ir.topology import Topology
from ..ops.attention.cached import CACHED_ATTENTION, CachedOperands
from ..ops.attention.columns import mask_columns
from ..partition.cut import UNSET
from ..partition.grow import control
from ..program import EntryPoint, Program, Slot

TOKEN_AXIS = 2
HELD = Atom("the held rows")  # of a growing cache, after evictions


@dataclass
class _Pair:
    """One attention's cached keys and values, and what the compressed graph adds for them."""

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
        return any(CachedOperands.of(node).new_keys for node in self.readers) or self.growing


def add_compressed_graph(program: Program) -> Program:
    """Copy `query`, so that each key brings its original position and the log of its weight.

    CachedAttention(q, K, V, bias)  ->  CachedAttention(q, K, V, bias[positions] + log_counts)
    """
    query, names = program.graphs["query"], program.unused_names()
    with program.graph.measuring(query.measures):
        pairs = _find_pairs(Topology(query.outputs.values()), program.cache)
        if not pairs:
            return program
        controls, held = {}, dims.total([])
        if growing := [pair.keys for pair in pairs if pair.growing]:
            controls["held"], count = control(program.graph, "held", growing[0].shape[TOKEN_AXIS])
            held = program.graph.declare(HELD, Measure(count, None), known_at(Stage.OLD_ROWS))
        roots = _compressed([*query.outputs.values()], pairs, program.cache, held)
    added = {
        x: names.numbered(x.node.attrs["name"])
        for p in pairs
        for x in (p.positions, p.log_counts)
        if x
    }
    optional = {x: names.plain(key) for key, x in controls.items()}
    shown = {
        x: names.numbered("observed") for pair in pairs for x in (pair.queries, pair.bias) if x
    }
    named = {x: name for name, x in query.inputs.items()} | added | optional
    # After an eviction the keys no longer show how many rows there have been, so `length` must.
    defaults = {
        n: w
        for n, w in query.defaults.items()
        if query.inputs[n] is not program.controls.get("length")
    }
    compressed = EntryPoint(
        {name: x for x, name in named.items()},
        dict(zip(query.outputs, roots, strict=True)) | {name: x for x, name in shown.items()},
        defaults | dict.fromkeys(optional.values(), UNSET),
        query.measures,
    )
    attention = [
        schema.Attention(
            named[pair.keys],
            named[pair.values],
            pair.readers[0].attrs["scale"],
            pair.ordered,
            key_bias=named[pair.key_bias] if pair.key_bias else None,
            positions=named[pair.positions] if pair.positions else None,
            log_counts=named[pair.log_counts] if pair.log_counts else None,
            queries=shown[pair.queries] if pair.queries else None,
            bias=shown[pair.bias] if pair.bias else None,
            cap=pair.readers[0].attrs.get("cap"),
        )
        for pair in pairs
    ]
    graphs = {**program.graphs, "compressed": compressed}
    return replace(
        program, graphs=graphs, attention=attention, controls={**program.controls, **controls}
    )


def _find_pairs(topology: Topology, cache: Mapping[Tensor, Slot]) -> list[_Pair]:
    """Keys and values that nothing but attention reads, and always together."""
    pairs: dict[Tensor, _Pair] = {}
    for node in topology.nodes:
        if node.op != CACHED_ATTENTION:
            continue
        keys, values = node.operand(1), node.operand(2)
        if keys in pairs or keys is values or keys not in cache or values not in cache:
            continue
        readers = topology.readers(keys)
        together = readers == topology.readers(values) and all(
            reader.op == CACHED_ATTENTION
            and reader.inputs[1:3] == (keys, values)
            and reader.inputs.count(keys) == reader.inputs.count(values) == 1
            and all(reader.attrs.get(key) == node.attrs.get(key) for key in ("scale", "cap"))
            for reader in readers
        )
        if together and keys not in topology.outputs and values not in topology.outputs:
            pairs[keys] = _Pair(keys, values, readers, cache[keys].rows is not None)
    return list(pairs.values())


def _compressed(
    roots: Sequence[Tensor], pairs: Sequence[_Pair], cache: Container[Tensor], held: Dim
) -> list[Tensor]:
    graph, causes = roots[0].graph, known_at(Stage.ANCHORS)
    owners = {node: pair for pair in pairs for node in pair.readers}
    for pair in pairs:
        kind = (*pair.keys.shape[:2], None)
        if any(node.optional(3) or CachedOperands.of(node).shown for node in pair.readers):
            pair.positions = graph.input("positions", Type(INT64, kind), causes)
        if not pair.growing:
            kind = pair.positions.shape if pair.positions else kind
            pair.log_counts = graph.input("log_counts", Type(FLOAT, kind), causes)

    def visit(node: Node, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if node not in owners:
            return outputs
        pair, given = owners[node], CachedOperands.of(outputs[0].node)
        if given.bias and given.bias in cache and given.bias.shape[2] == 1 and not given.new_keys:
            pair.key_bias = given.bias
        bias = _compressed_bias(pair, given, held)
        length = integers(graph, held) if pair.growing else given.length
        _expose(pair, given.queries, given.bias and bias)
        shown = given.shown and _of_kept_keys(given.shown, pair, given, held)
        given = given._replace(bias=bias, length=length, shown=shown)
        return [op(CACHED_ATTENTION, *given, **node.attrs)]

    return Rewrite().run(roots, visit)


def _expose(pair: _Pair, queries: Tensor, bias: Tensor | None) -> None:
    """What policies may look at. An output stays in memory, so the bias gives only its last row."""
    if pair.queries is None:
        pair.queries = queries
        pair.bias = bias and views.slice_(bias, window(2, bias.shape[2] - 1, bias.shape[2]))
    elif not pair.ordered and with_length(queries.shape, 1, 1) == with_length(
        pair.queries.shape, 1, 1
    ):
        pair.queries = views.concat([pair.queries, queries], 1)


def _compressed_bias(pair: _Pair, given: CachedOperands, held: Dim) -> Tensor | None:
    bias = given.bias and _of_kept_keys(given.bias, pair, given, held)
    if pair.log_counts is None:
        return bias
    counts = _per_query_head(pair.log_counts, pair, given, held)
    if new := given.new_keys:
        ones = views.full(new.graph, 0, FLOAT, with_length(counts.shape, 3, new.shape[2]))
        counts = views.concat([counts, ones], 3)
    return op("Add", bias, counts) if bias else counts


def _of_kept_keys(mask: Tensor, pair: _Pair, given: CachedOperands, held: Dim) -> Tensor:
    """A mask's columns at the kept keys' positions, and then those of this call's keys."""
    assert pair.positions is not None
    (batch, _, heads, _), length, new = given.queries.shape, given.length, given.new_keys
    original = length.node.attrs["entries"][0] if length else pair.keys.shape[2]
    total, front = original + (new.shape[2] if new else 0), (batch, heads, mask.shape[2])
    mask = views.broadcast(mask, (*front, total))
    positions = _per_query_head(pair.positions, pair, given, held)
    positions = views.broadcast(positions, (*front, positions.shape[3]))
    kept = op("GatherElements", mask_columns(mask, 0, original), positions, axis=3)
    return views.concat([kept, mask_columns(mask, original, total)], 3)


def _per_query_head(x: Tensor, pair: _Pair, given: CachedOperands, held: Dim) -> Tensor:
    """`[batch, key heads, keys]` as `[batch, query heads, 1, keys]`."""
    x = views.slice_(x, window(2, 0, held)) if pair.growing else x
    x = views.reshape(x, (*x.shape[:2], 1, x.shape[2]))
    return views.repeat(x, 1, x.shape[1], dims.floor_divide(given.queries.shape[2], x.shape[1]))
