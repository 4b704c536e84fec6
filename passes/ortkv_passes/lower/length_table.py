"""Works out all of a graph's lengths together, in a few operators on vectors.

A stream has several lengths in each layer. A node for each sum would cost more than a short step.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, helper

from ..ir import dims
from ..ir.dims import Atom, Dim
from ..ir.graph import Measure, Tensor
from ..ir.topology import Topology
from ..ir.weights import Weight

BINARY = {"min": "Min", "max": "Max", "div": "Div"}
# ONNX Runtime's Min and Max of int64 vectors go wrong from 2³¹ on, which a day of sound reaches.
_TESTS = {"Min": "Less", "Max": "Greater"}
_LARGEST_FACTOR = 2**31

_Sum = tuple[tuple["_Entry | Atom | None", int], ...]  # None stands for 1


class _Entry(NamedTuple):
    """An operator on two sums, whose terms all have a lower level."""

    level: int
    op: str
    number: int


class LengthTable:
    """It takes lengths that follow from the graph's inputs, so that it can run first."""

    def __init__(self, measures: Mapping[Atom, Measure]) -> None:
        self.wanted: dict[str, list[_Sum]] = {}  # each vector, by its name
        self._given: dict[Atom, None] = {}  # the lengths that are read off the inputs
        self._measures = measures
        self._entries: dict[tuple[str, _Sum, _Sum], _Entry] = {}
        self._atoms: dict[Atom, _Sum | None] = {}

    def sums(self, lengths: Sequence[Dim]) -> list[_Sum] | None:
        found = [self._sum(length) for length in lengths]
        return None if None in found else [each for each in found if each is not None]

    def spell(
        self,
        name_of: Callable[[Tensor], str],
        node: Callable[..., str],
        constant: Callable[[Weight], str],
    ) -> NodeProto:
        """Makes its nodes, and returns the last."""

        def integers(values: object) -> str:
            return constant(Weight.of(np.array(values, np.int64)))

        def evaluated(sums: Sequence[_Sum]) -> str:
            width = max(1, *map(len, sums))
            terms = [[*each, *[(None, 0)] * (width - len(each))] for each in sums]
            taken = node("Gather", known, integers([[places[x] for x, _ in row] for row in terms]))
            scaled = node("Mul", taken, integers([[factor for _, factor in row] for row in terms]))
            return node("ReduceSum", scaled, integers([1]), keepdims=0)

        places: dict[_Entry | Atom | None, int] = {None: 0}
        given, count = [integers([1])], 1
        for atom in self._given:
            x, axis = self._measures[atom]
            is_value = axis is None
            given.append(
                node("Reshape", name_of(x), given[0]) if is_value else node("Shape", name_of(x))
            )
            places[atom], count = count + (axis or 0), count + (1 if is_value else x.rank)
        known = node("Concat", *given, axis=0)
        groups = defaultdict[tuple[int, str], dict[_Entry, tuple[_Sum, _Sum]]](dict)
        for (op, left, right), entry in self._entries.items():
            groups[entry.level, op][entry] = left, right
        for (_, op), group in sorted(groups.items()):
            a, b = map(evaluated, zip(*group.values(), strict=True))
            results = (
                node("Where", node(_TESTS[op], a, b), a, b) if op in _TESTS else node(op, a, b)
            )
            known = node("Concat", known, results, axis=0)
            places |= {entry: place for place, entry in enumerate(group, count)}
            count += len(group)
        joined = evaluated([each for vector in self.wanted.values() for each in vector])
        sizes = integers([*map(len, self.wanted.values())])
        return helper.make_node("Split", [joined, sizes], [*self.wanted], "lengths")

    def _sum(self, dim: Dim) -> _Sum | None:
        total = defaultdict[_Entry | Atom | None, int](int)
        for monomial, coefficient in dims.terms(dim):
            product: _Sum | None = ((None, 1),)
            for index, factor in enumerate(map(self._atom, monomial)):
                product = self._entry("Mul", product, factor) if index else factor
            if product is None or abs(coefficient) > _LARGEST_FACTOR:
                return None
            for term, times in product:
                total[term] += coefficient * times
        return tuple(total.items())

    def _atom(self, atom: Atom) -> _Sum | None:
        if atom not in self._atoms:
            self._atoms[atom] = self._new_atom(atom)
        return self._atoms[atom]

    def _new_atom(self, atom: Atom) -> _Sum | None:
        if atom.args:
            a, b = map(self._sum, atom.args)
            return self._entry(BINARY[atom.kind], a, b) if atom.kind in BINARY else None
        source, axis = self._measures[atom]
        if axis is None and source.op == "integers":
            return self._sum(source.node.attrs["entries"][0])
        if source.known_shape is None:
            return None
        if source.op != "input" and not (axis is None and _is_control(source)):
            return None
        self._given[atom] = None
        return ((atom, 1),)

    def _entry(self, op: str, a: _Sum | None, b: _Sum | None) -> _Sum | None:
        if a is None or b is None:
            return None
        level = 1 + max((term.level for term, _ in a + b if isinstance(term, _Entry)), default=0)
        return ((self._entries.setdefault((op, a, b), _Entry(level, op, len(self._entries))), 1),)


def _is_control(x: Tensor) -> bool:
    """An input, or its default."""
    return all(node.op in ("input", "constant", "Less", "Where") for node in Topology([x]).nodes)
