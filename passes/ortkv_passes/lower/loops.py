"""Writes the nodes between a `Tile` and its `Tiles` as the body of a Loop."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from ..ir.dims import Shape
from ..ir.graph import BOOL, INT64, Node
from ..ir.names import Names
from ..ir.protos import captures
from ..ir.weights import Weight
from .spell import Speller


def as_loop(
    node: Node,
    inputs: Sequence[str],
    outputs: Sequence[str],
    tile: tuple[str, str],
    speller: Speller,
    names: Names,
) -> NodeProto:
    """Moves a `Tiles`' body out of the speller's nodes. `tile` names its start and its size."""
    joins, (start, size) = node.attrs["joins"], tile
    (rows, each, trips), results, firsts = inputs[:3], inputs[3:], inputs[3 + len(joins) :]
    trip, going, left, goes_on = map(names.numbered, ("trip", "going", "left", "going"))
    body = [
        helper.make_node("Mul", [trip, each], [start]),
        helper.make_node("Sub", [rows, start], [left]),
        helper.make_node("Min", [each, left], [size]),
        helper.make_node("Identity", [going], [goes_on]),
        *_take_dependent(speller.nodes, {start, size}),
    ]
    given, made = [_value(trip, INT64, 0), _value(going, BOOL, 0)], [_value(goes_on, BOOL, 0)]
    order = sorted(range(len(joins)), key=lambda index: not joins[index])  # carried values first
    for index in order:
        x, name = node.operand(3 + index), names.numbered("tile")
        carried = [names.numbered("so_far")] if joins[index] else []
        body.append(
            helper.make_node(joins[index] or "Identity", [*carried, results[index]], [name])
        )
        given += [_value(so_far, x.dtype, x.rank) for so_far in carried]
        made.append(_value(name, x.dtype, x.rank))
    return helper.make_node(
        "Loop",
        [trips, speller.constant(Weight.of(np.array(True))), *firsts],
        [outputs[index] for index in order],
        body=helper.make_graph(body, names.numbered("one_tile"), given, made),
    )


def restacked(name: str, shape: Shape, speller: Speller) -> str:
    """A Loop's stacked result. ONNX's reference evaluator leaves out its first axis."""
    return speller.node("Reshape", name, speller.vector(shape), allowzero=1)


def _take_dependent(nodes: list[NodeProto], reached: set[str]) -> list[NodeProto]:
    taken, kept = [], []
    for node in nodes:
        if reached.isdisjoint([*node.input, *captures(node)]):
            kept.append(node)
        else:
            taken.append(node)
            reached.update(filter(None, node.output))
    nodes[:] = kept
    return taken


def _value(name: str, dtype: int, rank: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, [None] * rank)
