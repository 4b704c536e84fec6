"""Guards for what the CUDA provider's kernels would get wrong in silence."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...ir.build import all_true, op
from ...ir.constants import integers, scalar
from ...ir.graph import BOOL, VIEWS, Node, Tensor, Type
from ...ir.stage import Stage, known_at
from ...ir.topology import Topology
from ...program import EntryPoint, Guard, Program, Slot


def guard_positions(program: Program) -> Program:
    """Check that a step's positions lie in their table. CUDA's Gather gives zeros for any other.

    Gather(table, positions)  ->  the same, and the guard Less(positions, rows of the table)
    """
    conditions = {}
    for name, entry in program.graphs.items():
        with program.graph.measuring(entry.measures):
            nodes = Topology(entry.outputs.values()).nodes
        conditions[name] = [inside for node in nodes if (inside := _inside_table(node))]
    return guarded(program, conditions, "each position lies in its table")


def _inside_table(node: Node) -> Tensor | None:
    if node.op not in ("Gather", "GatherND") or any(x.known_shape is None for x in node.operands):
        return None
    table, indices = node.operands
    if not (table.is_constant and _is_position(indices)):
        return None
    if node.op == "GatherND" and (indices.shape[-1] != 1 or node.attrs.get("batch_dims")):
        return None
    node.graph.origin, rows = node.origin, table.shape[node.attrs.get("axis", 0)]
    return op("Less", indices, integers(node.graph, rows, indices.dtype))


def _is_position(indices: Tensor) -> bool:
    """Counted up from the rows so far. Buckets of distances and chosen experts are not."""
    counting = Topology([indices], lambda x: x.op not in (*VIEWS, "Add", "Sub", "Mul", "Cast"))
    return any(
        x.op in ("iota", "integers", "CumSum", "input") and x.reads(Stage.OLD_ROWS)
        for x in counting.given
    )


def guarded(program: Program, conditions: Mapping[str, Sequence[Tensor]], assumes: str) -> Program:
    """With one guard for all the conditions. Prime has no guards, so it caches its answer."""
    if not any(conditions.values()):
        return program
    graph, names = program.graph, program.unused_names()
    cache, inputs, name = dict(program.cache), dict[str, Tensor](), names.numbered("guard")

    def together(parts: Sequence[Tensor]) -> Tensor:
        scalars = [x if x.shape == () else all_true(x) for x in dict.fromkeys(parts)]
        return functools.reduce(lambda a, b: op("And", a, b), scalars, scalar(graph, True, BOOL))

    prime = program.graphs["prime"]
    if conditions["prime"]:
        slot = Slot(together(conditions["prime"]), name=names.numbered("cache"))
        inputs[slot.name] = graph.input("cache", Type(BOOL, ()), known_at(Stage.ANCHORS))
        cache[inputs[slot.name]] = slot
        prime = replace(prime, outputs={**prime.outputs, slot.name: slot.made})

    def change(key: str, entry: EntryPoint) -> EntryPoint:
        if key == "prime":
            return prime
        outputs = {**entry.outputs, name: together([*conditions[key], *inputs.values()])}
        return replace(entry, inputs={**entry.inputs, **inputs}, outputs=outputs)

    program = program.each_graph(change)
    first = next(x for parts in conditions.values() for x in parts)
    guard = Guard(program.graphs["query"].outputs[name], first.node.origin, assumes, name=name)
    return replace(program, cache=cache, guards=[*program.guards, guard])
