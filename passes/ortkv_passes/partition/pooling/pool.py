"""Follows query rows through a graph, and replaces each place where they meet by a sum.

    ReduceMean(x)  ->  Div(total, n),  where each chunk adds ReduceSum(x) to `total`

A total is a new input, so what is left treats every row apart.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ortkv_format.manifest import Merge

from ...ir import dims, views
from ...ir.attributes import Note
from ...ir.build import remake
from ...ir.flow import backward, forward, restricted
from ...ir.graph import Node, Origin, Tensor, Type
from ...ir.marks import Mark
from ...ir.rewrite import Rewrite
from ...ir.stage import Stage, union
from ...ir.topology import Topology
from ..rows import Mixed, Proof, Rows, follow, one_row

Along = tuple[Tensor, int | None]  # an operand, and its axis that is summed over, if it has it
Partial = Callable[..., Sequence[Tensor]]  # from some rows of the operands to their part of a sum
Meeting = Callable[["Pool", Node], Tensor | Sequence[Tensor] | None]
MEETINGS: dict[str, Meeting] = {}  # meetings.py fills it


class Share(NamedTuple):
    """The operands of a sum on one group's rows, or on rows that are not chunked."""

    operands: Sequence[Tensor]
    owner: str | None
    fillers: dict[int, Mark]  # operands that are one row, to be repeated like the others' rows


@dataclass(frozen=True, eq=False)
class Sum:
    merge: Merge
    partial: Partial
    axes: Sequence[int | None]  # along which each operand is divided into shares
    shares: Sequence[Share]
    totals: Sequence[Tensor]
    origin: Origin


class Pool:
    def __init__(self, proof: Proof) -> None:
        self.proof = proof
        self.sums: dict[tuple[object, ...], Sum] = {}  # each after those that it reads
        self.means: dict[Tensor, tuple[Tensor, Sequence[int]]] = {}  # of what, along which axes
        self.maxima: dict[Tensor, Tensor] = {}  # of the logits of a softmax
        self._open: set[Node] = set()
        self._slices: dict[tuple[Tensor, Mark], Tensor] = {}
        self._done: dict[Node, Sequence[Tensor]] = {}
        # A node may mix rows and yet do no harm, if only slices of it are read.
        self._failed: dict[Node, Mixed] = {}

    def run(self, roots: Sequence[Tensor]) -> list[Tensor]:
        rewrite = Rewrite()
        for node in Topology(roots, lambda x: not x.on_queries).nodes:
            rewrite.record(node, [*map(self.settled, rewrite.remake(node))])
        return [rewrite[x] for x in roots]

    def needed(self, roots: Sequence[Tensor]) -> tuple[Topology, list[Sum]]:
        """The nodes and sums behind the roots. Raises `Mixed` if rows meet in any other way."""
        nodes, sums = set(Topology(roots).nodes), list[Sum]()
        roots = list(roots)
        for each in reversed(self.sums.values()):
            if any(total.node in nodes for total in each.totals):
                operands = [x for share in each.shares for x in share.operands]
                nodes.update(Topology(operands, lambda x: x.node in nodes).nodes)
                sums.insert(0, each)
                roots += operands
        topology = Topology(roots, lambda x: not x.on_queries)
        for node in topology.nodes:
            if node in self._failed:
                raise Mixed(*self._failed[node].args)
        return topology, sums

    def axis(self, x: Tensor) -> int | None:
        """Where its rows lie, if it has any."""
        if x in self.proof.stacked:
            return x.node.attrs["axis"]
        return self.proof.marks[x].mark.axis if x in self.proof.marks else None

    def total(self, merge: Merge, partial: Partial, *operands: Along) -> Sequence[Tensor]:
        """What `partial` gives on all the rows, from merging what it gives on each chunk."""
        given = [(self.settled(x), axis) for x, axis in operands]
        whole = partial(*(x for x, _ in given))
        if (merge, *whole) not in self.sums:
            graph, shares = whole[0].graph, list(self._shares(given))
            causes = functools.reduce(union, (x.causes for x, _ in given))
            totals = [graph.input("total", Type(x.dtype, x.known_shape), causes) for x in whole]
            axes = [None if a is None or x.shape[a] == 1 else a for x, a in given]
            self.sums[merge, *whole] = Sum(merge, partial, axes, shares, totals, graph.origin)
        return self.sums[merge, *whole].totals

    def settled(self, x: Tensor) -> Tensor:
        """x, with every node behind it followed or replaced."""
        node = x.node
        if not x.on_queries:
            return _as_cached(x)
        if node in self._open:  # Views simplify, which can lead back here.
            self._failed[node] = Mixed(f"{node.origin} mixes query rows", [])
            return x
        if node not in self._done:
            self._open.add(node)
            try:
                inputs = [tensor and self.settled(tensor) for tensor in node.inputs]
                found = self._followed(node) if inputs == [*node.inputs] else remake(node, inputs)
                self._done[node] = found if found == node.outputs else [*map(self.settled, found)]
            finally:
                self._open.remove(node)
        return self._done[node][x.index]

    def _followed(self, node: Node) -> Sequence[Tensor]:
        """Its own outputs, or others that take their place."""
        if self._is_free_of_rows(node):
            return node.outputs
        if node.op == "slice" and node.operand(0).node in self._failed:
            if (rows := self._rows_of(node.operand(0), node.attrs["window"])).node is not node:
                return [rows]
        elif found := self._by_pieces(node):
            return found
        try:
            follow(self.proof, node)
        except Mixed as mixed:
            self._failed[node] = mixed.with_traceback(None)
            for output in node.outputs:
                self.proof.marks.pop(output, None)
            return self._met(node) or node.outputs
        return node.outputs

    def _is_free_of_rows(self, node: Node) -> bool:
        """What plain chunking cannot allow: the number of rows, their positions, a single draw."""
        proof, result = self.proof, node.outputs[0]
        if node.op == "iota":
            owners = proof.owners_of(count := result.shape[0])
            if owners and count == proof.counts[owners[0]]:
                proof.marks[result] = Rows(owners[0], Mark(0, 1, (1, count)))
            return result in proof.marks or not owners
        if node.op == "integers" or Note.DRAW in node.attrs:
            sized = proof.owners_of(dims.product(result.known_shape or ()))
            return not sized and all(self.axis(x) is None for x in node.operands)
        return False

    def _by_pieces(self, node: Node) -> Sequence[Tensor] | None:
        """Relu(concat(a, q))  ->  concat(Relu(a), Relu(q)), for rows that were summed together."""
        for index, x in enumerate(node.inputs):
            marks = x in self.proof.stacked and x and forward(node, index, views.concat_mark(x))
            if marks and backward(node.outputs[0], marks[0]):
                tiles = [self._tile(node, window) for window in marks[0].windows()]
                return [
                    _stacked([tile[output.index] for tile in tiles], mark, output)
                    for output, mark in zip(node.outputs, marks, strict=True)
                ]
        return None

    def _tile(self, node: Node, window: Mark, output: int = 0) -> list[Tensor]:
        pairs = zip(node.inputs, backward(node.outputs[output], window) or (), strict=True)
        inputs = [self._rows_of(x, mark) if x and mark else x for x, mark in pairs]
        return [*map(self.settled, restricted(node, inputs, window))]

    def _rows_of(self, x: Tensor, window: Mark) -> Tensor:
        """A slice. Where x is made from the count of joined rows, as a mask is, so is its slice."""
        is_mask = x.node in self._failed and x.node.inputs and not varies(x)
        if is_mask and backward(x, window):
            if (x, window) not in self._slices:
                self._slices[x, window] = self._tile(x.node, window, x.index)[x.index]
            return self._slices[x, window]
        return views.slice_(x, window)

    def _met(self, node: Node) -> Sequence[Tensor] | None:
        ranked = all(x.known_shape is not None for x in (*node.operands, *node.outputs[:1]))
        if node.op not in MEETINGS or not ranked:
            return None
        try:
            found = MEETINGS[node.op](self, node)
        except Mixed:
            return None
        return [found] if isinstance(found, Tensor) else found

    def _shares(self, operands: Sequence[Along]) -> Iterator[Share]:
        proof, reason = self.proof, "a sum's operands do not share their rows"
        if any(self.axis(x) not in (None, axis) for x, axis in operands):
            raise Mixed(reason, [])
        if stacked := next((x for x, _ in operands if x in proof.stacked), None):
            for window in views.concat_mark(stacked).windows():
                yield from self._shares([(self._within(x, a, window), a) for x, a in operands])
            return
        carriers = [x for x, _ in operands if x in proof.marks]
        if not carriers:
            yield Share([x for x, _ in operands], None, {})
            return
        owner, mark = proof.marks[min(carriers, key=proof.uniform.__contains__)]
        share = Share(tensors := [x for x, _ in operands], owner, {})
        for index, (x, axis) in enumerate(operands):
            if axis is None or (x.shape[axis] == 1 and x not in proof.marks):
                continue
            if x in proof.marks and proof.marks[x].mark == mark.on(axis):
                proof.unite(owner, proof.marks[x].owner)
            elif row := one_row(x, mark.on(axis)):
                tensors[index], share.fillers[index] = self.settled(row), mark.on(axis)
            else:
                raise Mixed(reason, [])
        yield share

    def _within(self, x: Tensor, axis: int | None, window: Mark) -> Tensor:
        if axis is None or x.shape[axis] == 1:
            return x
        return self.settled(self._rows_of(x, window.on(axis)))


def varies(x: Tensor) -> bool:
    """Whether it depends on more of the queries than their lengths."""
    return any(cause.stage is Stage.QUERIES and cause.aspect != "lengths" for cause in x.causes)


def _stacked(pieces: Sequence[Tensor], seam: Mark, like: Tensor) -> Tensor:
    """A concat that stays outermost, where `views.concat` would move a repeat outside it."""
    return like.graph.view(
        "concat", pieces, like.dtype, like.shape, axis=seam.axis, outer=seam.outer
    )


def _as_cached(x: Tensor) -> Tensor:
    """A cache may hold 16-bit values in float32, where they can be larger. A sum takes those."""
    if x.op == "Cast" and x.source.op == "Cast" and (cached := x.source.source).op == "input":
        return cached if cached.dtype == x.dtype else x
    return x
