"""Sends what depends on anchors alone to `prime`. What crosses over to `query` is the cache."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from ..ir import dims
from ..ir.build import all_true, cast
from ..ir.constants import integers
from ..ir.graph import BOOL, FLOATS, INT64, Graph, Measure, Tensor, Type
from ..ir.names import Names
from ..ir.rewrite import Rewrite
from ..ir.stage import Stage, known_at
from ..ir.topology import Topology
from ..ir.weights import Weight
from ..program import EntryPoint, Program, Slot

_INTEGERS = [
    getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)
]
UNSET = Weight.of(np.array(-1))  # what a control holds if the caller leaves it out
STORABLE = {BOOL, *FLOATS, *_INTEGERS}
# Free or nearly, and larger than what they read: the cache holds their operands.
_EXPANDING = {"repeat", "iota", "integers", "DequantizeLinear", "com.microsoft::DequantizeLinear"}


def cut(program: Program) -> Program:
    """Make the graphs `prime` and `query`. Where the second read the first, it takes an input.

    Add(Relu(a), q)  ->  prime: cache_0 = Relu(a);  query: Add(cache_0, q)
    """
    program, results = _with_named_results(_with_anchor_lengths(program))
    graph, cache, rewrite = program.graph, dict(program.cache), Rewrite()
    with graph.measuring(program.measures):
        crossing = Topology(results["query"].values(), _is_cached).given
        for x in (x for x in crossing if x not in program.cache):
            made = cast(x, program.target.cache_types.get(x.dtype, x.dtype))
            given = _cache_input(graph, Type(made.dtype, made.known_shape, made.type_proto))
            cache[given], rewrite.tensors[x] = Slot(made), cast(given, x.dtype)
        queried = dict(
            zip(results["query"], rewrite.run([*results["query"].values()]), strict=True)
        )
        guards = [replace(guard, holds=rewrite.run([guard.holds])[0]) for guard in program.guards]
    names = Names([*(s.name for s in program.inputs), *results["prime"], *queried])
    # Lengths come last, as most are never read.
    lengths = {measure.tensor for measure in program.measures.values()}
    slots = sorted(cache.items(), key=lambda pair: pair[0] in lengths)
    cache = {x: replace(slot, name=names.numbered("cache")) for x, slot in slots}
    controls = {names.plain(key): x for key, x in program.controls.items()}
    anchors = {s.name: s.anchors for s in program.inputs if s.anchors and in_prime(s.anchors)}
    queries = {s.name: s.queries for s in program.inputs if s.queries}

    def defaults(inputs: Iterable[str]) -> dict[str, Weight]:
        return {n: program.source.weights[n] for n in inputs if n in program.source.weights}

    made_by_prime = {slot.name: slot.made for slot in cache.values()} | results["prime"]
    state = {each.name: x for x, each in program.carried.items()}
    graphs = {
        "prime": EntryPoint(anchors, made_by_prime, defaults(anchors)),
        "query": EntryPoint(
            queries | {slot.name: x for x, slot in cache.items()} | state | controls,
            queried,
            dict.fromkeys(controls, UNSET) | defaults(queries),
            program.measures,
        ),
    }
    return replace(program, cache=cache, graphs=graphs, guards=guards)


def in_prime(x: Tensor) -> bool:
    return x.stage <= Stage.ANCHORS


def is_worth_storing(x: Tensor) -> bool:
    return x.dtype in STORABLE and x.op not in _EXPANDING


def _is_cached(x: Tensor) -> bool:
    return x.stage is Stage.ANCHORS and (is_worth_storing(x) or x.op == "input")


def _cache_input(graph: Graph, kind: Type) -> Tensor:
    return graph.input("cache", kind, known_at(Stage.ANCHORS))


def _with_anchor_lengths(program: Program) -> Program:
    """Read each anchor length off a query input that shares it, or else cache it."""
    graph, cache, measures = program.graph, dict(program.cache), dict(program.measures)
    shared = {
        atom: Measure(spec.queries, axis)
        for spec in program.inputs
        if spec.queries is not None
        for axis, dim in enumerate(spec.queries.known_shape or ())
        if (atom := dims.as_atom(dim))
    }
    for atom in [a for a in graph.measures if graph.lengths.stage(dims.of(a)) is Stage.ANCHORS]:
        measures[atom] = shared.get(atom) or Measure(_cache_input(graph, Type(INT64, (1,))), None)
        if atom not in shared:
            cache[measures[atom].tensor] = Slot(integers(graph, [dims.of(atom)]))
    return replace(program, cache=cache, measures=measures)


def _with_named_results(program: Program) -> tuple[Program, dict[str, dict[str, Tensor]]]:
    """Name each part, guard and tensor of new rows. Also returns them, by graph and by name."""
    names, given = program.unused_names(), {s.name: s.tensors for s in program.inputs}
    results: dict[str, dict[str, Tensor]] = {"prime": {}, "query": {}}

    def add(name: str, x: Tensor, graph: str = "") -> str:
        results[graph or ("prime" if in_prime(x) else "query")][name] = x
        return name

    outputs = []
    for output in program.outputs:
        # Only an input itself can have an input's name.
        clashes = output.name in given and output.named not in given[output.name]
        name = add(names.numbered("output") if clashes else output.name, output.named)
        parts = [
            replace(
                p, name=name if p.tensor is output.named else add(names.numbered("part"), p.tensor)
            )
            for p in output.parts
        ]
        outputs.append(replace(output, parts=parts))
    guards = [
        replace(guard, name=add(names.numbered("guard"), all_true(guard.holds), "query"))
        for guard in program.guards
    ]
    cache = {
        x: replace(s, rows_name=add(names.numbered("new_rows"), s.rows, "query")) if s.rows else s
        for x, s in program.cache.items()
    }
    carried = {
        x: replace(
            each,
            name=add(names.numbered("state"), each.first, "prime"),
            next_name=add(names.numbered("next_state"), each.next, "query"),
        )
        for x, each in program.carried.items()
    }
    return replace(program, outputs=outputs, guards=guards, cache=cache, carried=carried), results
