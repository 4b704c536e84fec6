"""Making each input's tensors. A split or growing input is a Concat of two from the start."""

from __future__ import annotations

import math

from ..core import dims, views
from ..core.dims import Atom, Dim
from ..core.graph import FLOATS, Tensor, Type
from ..core.infer import describe_type
from ..core.lengths import ANCHORS, OLD_ROWS, QUERIES, STEP_LENGTHS, query_bits
from ..core.marks import with_length
from ..errors import CompileError
from ..program import Input, Program

# What a mask may hold where it hides, by whether it is a float. The compiler tries each.
HIDING = {False: (0, 1), True: (-math.inf, 0, 1)}


class InputMaker:
    def __init__(self, program: Program) -> None:
        self._program, self._lengths = program, program.graph.lengths
        self._types = {v.name: describe_type(v.type)[2] for v in program.source.proto.graph.input}

    def declare(self) -> dict[str, Tensor]:
        program, tensors = self._program, {}
        for spec in program.inputs:
            if spec.role == "anchor":
                tensors[spec.name] = spec.anchors = self._plain(spec, ANCHORS, ANCHORS)
        if joined := [spec for spec in program.inputs if spec.role in ("split", "grow")]:
            tensors |= self._joined(joined)
        for index, spec in enumerate(s for s in program.inputs if s.role == "query"):
            values, lengths = query_bits(index + 1)
            tensors[spec.name] = spec.queries = self._plain(spec, values | lengths, lengths)
        self._lengths.may_tie = self._may_tie
        return tensors

    def _atom(self, spec: Input, axis: int, suffix: str = "") -> Atom:
        atom = Atom(f"{spec.name}[{axis}]{suffix}")
        symbol = spec.declared[axis] if spec.declared else None
        if isinstance(symbol, str) and not suffix:
            self._lengths.labels[atom] = symbol
        self._lengths.of_inputs.append(atom)
        if self._program.sample and spec.name in self._program.sample and not suffix:
            self._program.sample_lengths[atom] = self._program.sample[spec.name].shape[axis]
        return atom

    def _atoms(self, spec: Input, skip: int | None = None) -> dict[int, Atom]:
        free = [a for a, dim in enumerate(spec.declared or ()) if not isinstance(dim, int)]
        return {axis: self._atom(spec, axis) for axis in free if axis != skip}

    def _shape(self, spec: Input, atoms: dict[int, Atom]) -> tuple[Dim, ...]:
        return tuple(
            self._lengths.resolve(dims.of(atoms[axis]))
            if axis in atoms
            else dim
            if isinstance(dim, int)
            else 0
            for axis, dim in enumerate(spec.declared or ())
        )

    def _plain(self, spec: Input, varies: int, lengths: int) -> Tensor:
        atoms = self._atoms(spec)
        shape = None if spec.declared is None else self._shape(spec, atoms)
        kind = Type(spec.dtype, shape, self._types[spec.name])
        tensor = self._program.graph.input(spec.name, kind, varies)
        for axis, atom in atoms.items():
            self._lengths.declare(atom, tensor, axis, lengths)
            self._lengths.presumed_nonempty.append((atom,))
        return tensor

    def _joined(self, specs: list[Input]) -> dict[str, Tensor]:
        program, first = self._program, specs[0]
        old, new = (self._atom(first, first.axis or 0, side) for side in (" anchors", " queries"))
        program.rows = self._rows(first, old, new)
        batches: dict[tuple[int, str], Dim] = {}
        tensors = {}
        for spec in specs:
            axis = spec.axis or 0
            atoms = self._atoms(spec, skip=axis)
            anchors, queries = self._two_sides(spec, atoms)
            if spec is first:
                self._lengths.declare(old, anchors, axis, anchors.varies)
                self._lengths.declare(new, queries, axis, query_bits(0)[1])
            tensors[spec.name] = views.concat(
                [self._widened(spec, anchors, queries), queries], axis
            )
            for other, atom in atoms.items():
                label = self._lengths.labels.get(atom)
                if label and label == (spec.declared or ())[axis] and spec.role == "grow":
                    self._lengths.equate(queries.shape[other], dims.total(program.rows))
                elif label:  # rows that are cut together are batched together
                    batch = batches.setdefault((other, label), queries.shape[other])
                    self._lengths.equate(batch, queries.shape[other])
        # A growing cache is proven by letting a step have no rows, so only the sum is nonempty.
        growing = first.role == "grow"
        self._lengths.presumed_nonempty += [(old, new)] if growing else [(old,), (new,)]
        return tensors

    def _two_sides(self, spec: Input, atoms: dict[int, Atom]) -> tuple[Tensor, Tensor]:
        graph, (old, new), growing = self._program.graph, self._program.rows, spec.role == "grow"
        shape, axis = self._shape(spec, atoms), spec.axis or 0
        earlier = tuple(old if growing and dim == old + new else dim for dim in shape)
        kinds = [
            Type(spec.dtype, with_length(s, axis, n)) for s, n in ((earlier, old), (shape, new))
        ]
        anchors = spec.anchors = graph.input(spec.name, kinds[0], OLD_ROWS if growing else ANCHORS)
        queries = spec.queries = graph.input(spec.name, kinds[1], sum(query_bits(0)))
        for other, atom in atoms.items():
            tensor, varies = (queries, STEP_LENGTHS) if growing else (anchors, ANCHORS)
            self._lengths.declare(atom, tensor, other, varies)
            self._lengths.presumed_nonempty.append((atom,))
        return anchors, queries

    def _widened(self, spec: Input, anchors: Tensor, queries: Tensor) -> Tensor:
        """The old rows of a square mask. They were given before the new columns were: hidden."""
        for axis in range(anchors.rank):
            if axis != spec.axis and anchors.shape[axis] != queries.shape[axis]:
                spec.columns = axis
                values = HIDING[anchors.dtype in FLOATS]
                value = values[min(self._program.hiding, len(values) - 1)]
                shape = with_length(anchors.shape, axis, self._program.rows[1])
                hidden = views.full(anchors.graph, value, anchors.dtype, shape)
                anchors = views.concat([anchors, hidden], axis)
        return anchors

    def _rows(self, spec: Input, old: Atom, new: Atom) -> tuple[Dim, Dim]:
        program, boundary = self._program, self._program.boundary
        total = (spec.declared or ())[spec.axis or 0]
        anchors: Dim = boundary if isinstance(boundary, int) else dims.of(old)
        if isinstance(boundary, tuple):
            anchors = dims.of(Atom(f"{boundary[0]}[{boundary[1]}]"))
        if program.sample:
            count = program.sample[spec.name].shape[spec.axis or 0]
            known = dims.substitute(anchors, program.sample_lengths)
            rows = known if isinstance(known, int) else program.sample_anchors or count // 2
            program.sample_anchors = rows
            program.sample_lengths |= {old: rows, new: count - rows}
        queries = total - anchors if isinstance(total, int) else dims.of(new)
        if isinstance(queries, int) and queries < 1:
            raise CompileError(
                f"{spec.name!r} has {total} rows, so {anchors} anchors leave no query."
            )
        return self._lengths.resolve(anchors), self._lengths.resolve(queries)

    def _may_tie(self, a: Dim, b: Dim) -> bool:
        """Lengths that are broadcast together are equal, unless one may well be 1."""
        seen = [dims.substitute(dim, self._program.sample_lengths) for dim in (a, b)]
        if dims.static(seen) and seen != [1, 1]:
            return seen[0] == seen[1]
        first, second = dims.as_atom(a), dims.as_atom(b)
        if first is None or second is None or first.args or second.args:
            return True
        one_side = len({bool(self._lengths.varies(dim) & QUERIES) for dim in (a, b)}) == 1
        return one_side or self._lengths.labels.get(first) == self._lengths.labels.get(second)
