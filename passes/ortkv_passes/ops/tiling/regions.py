"""Finds the nodes around a large tensor that treat its rows apart, until it is small again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from onnx import TensorProto

from ...ir import dims
from ...ir.dims import Dim
from ...ir.flow import backward, forward, own_axis
from ...ir.graph import DOUBLE, FLOAT, Node, Tensor
from ...ir.marks import Mark
from ...ir.topology import Topology
from ...rules.cost import Costs
from ...rules.reductions import reduced_axes
from ..attention.neutral import ATTENTION
from ..quantisers import is_dequantized

_LEAST_GAIN = 16  # how many times as large as all that enters or leaves a region its tensor is
_WORTH_MORE_NODES = 3  # times smaller
_SMALL_ROW = 64  # bytes
_MOST_NODES = 200
# Reductions of the rows themselves, and what joins two tiles' results.
JOINED_BY = {"ReduceSum": "Add", "ReduceMean": "Add", "ReduceMax": "Max", "ReduceMin": "Min"}


class Member(NamedTuple):
    """Where the rows lie in a node. A mark's offsets are the length of one row, and of them all."""

    operands: list[Mark | None]  # None for one that every tile reads whole
    results: list[Mark] | None  # None if it reduces the rows


@dataclass
class Region:
    topology: Topology
    rows: Dim
    members: dict[Node, Member] = field(default_factory=dict)

    def entering(self) -> Iterator[tuple[Tensor, Mark | None]]:
        for node, member in self.members.items():
            for x, mark in zip(node.inputs, member.operands, strict=True):
                if x and x.node not in self.members:
                    yield x, mark

    def leaving(self) -> Iterator[tuple[Tensor, Mark | None]]:
        for node, member in self.members.items():
            for x in node.outputs:
                readers = self.topology.readers(x)
                if x in self.topology.outputs or any(r not in self.members for r in readers):
                    yield x, member.results[x.index] if member.results else None

    @property
    def reduces_rows(self) -> bool:
        return any(member.results is None for member in self.members.values())

    def add_maker(self, x: Tensor, mark: Mark) -> bool:
        """These return False if that node does not treat the rows apart."""
        node = x.node
        if node.op == ATTENTION or any(map(_measures_itself, node.outputs)):
            return False
        if any(map(is_dequantized, node.operands)):
            return False
        spreads = node.op == "repeat" and own_axis(node) == mark.axis
        operands: list[Mark | None] | None
        operands = [None] if spreads and x.source.shape[mark.axis] == 1 else backward(x, mark)
        if operands is None or not node.inputs:
            return False
        results = [mark]
        if node.axes is not None:
            label = node.axes.outputs[x.index][mark.axis]
            results = [mark.on(list(labels).index(label)) for labels in node.axes.outputs]
        self.members[node] = Member(operands, results)
        return True

    def add_reader(self, node: Node, x: Tensor, mark: Mark) -> bool:
        if any(t.known_shape is None for t in (*node.operands, *node.outputs)):
            return False
        if results := forward(node, node.inputs.index(x), mark):
            return self.add_maker(node.outputs[0], results[0])
        if node.op not in JOINED_BY or x.dtype not in (FLOAT, DOUBLE):
            return False
        if mark.axis not in (reduced_axes(node) or ()):
            return False
        self.members[node] = Member([mark, None][: len(node.inputs)], None)
        return True

    def is_consistent(self) -> bool:
        """Each member reads the others' tiles as they were made."""
        for node, member in self.members.items():
            for x, mark in zip(node.inputs, member.operands, strict=True):
                maker = self.members.get(x.node) if x else None
                if x and maker and (maker.results is None or maker.results[x.index] != mark):
                    return False
        return True

    def can_be_a_loop(self) -> bool:
        """Nothing that it reads waits for its results."""
        given = [x for x, _ in self.entering()] + [x for n in self.members for x in n.needs]
        first = min(node.id for node in self.members)
        before = Topology(given, lambda x: x.node.id < first).nodes
        has_strings = any(x.dtype in (0, TensorProto.STRING) for x, _ in self.leaving())
        return not has_strings and self.members.keys().isdisjoint(before)


def _measures_itself(x: Tensor) -> bool:
    atoms = (atom for dim in x.known_shape or () for atom in dims.leaves(dim))
    return x.known_shape is None or any(x.graph.measures[a].tensor.node is x.node for a in atoms)


class Finder:
    """Finds regions in one graph. `costs` has the lengths at which to compare sizes."""

    def __init__(self, topology: Topology, costs: Costs, hopeless: set[Tensor]) -> None:
        self._topology, self._length, self.size = topology, costs.value, cache(costs.bytes)
        self.hopeless = hopeless  # a region that needs one would fail as another did
        self._reached: set[Tensor] = set()

    def around(self, x: Tensor) -> Region | None:
        """Along the axis that leaves the least outside. None if a loop would save too little."""
        self._reached = {x}
        grown = [
            (found[0], found[1].reduces_rows, -self._length(length), axis, found[1])
            for axis, length in enumerate(x.shape)
            if self._length(length) >= _LEAST_GAIN and (found := self._grown(x, axis))
        ]
        if not grown:
            self.hopeless |= self._reached
        return min(grown)[-1] if grown else None

    def _grown(self, x: Tensor, axis: int) -> tuple[int, Region] | None:
        """Take in the largest tensor on the border, for as long as that can be done.

        Returns the size of the largest that is left, with the region.
        """
        topology, best = self._topology, None
        region, enough = Region(topology, x.shape[axis]), self.size(x) // _LEAST_GAIN
        small = _SMALL_ROW * max(map(self._length, x.shape))
        growing = region.add_maker(x, Mark(axis, 1, (1, region.rows)))
        while growing and len(region.members) < _MOST_NODES and region.is_consistent():
            border = [pair for pair in region.entering() if pair[0].op != "constant"]
            largest, mark = max([*border, *region.leaving()], key=lambda pair: self.size(pair[0]))
            if (size := self.size(largest)) <= enough and region.can_be_a_loop():
                best = size, Region(topology, region.rows, dict(region.members))
                enough = size // _WORTH_MORE_NODES
            if mark is None or largest in topology.outputs or (best and size <= small):
                break
            if largest in self.hopeless:
                break
            if largest.node not in region.members:
                growing = region.add_maker(largest, mark)
            else:
                readers = [node for node in topology.readers(largest) if node not in region.members]
                growing = all(region.add_reader(node, largest, mark) for node in readers)
            if growing:
                self._reached.add(largest)
        return best
