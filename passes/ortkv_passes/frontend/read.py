"""Reading a model under its roles, again and again until no more lengths are found equal."""

from __future__ import annotations

from dataclasses import replace

from ..core import dims, views
from ..core.build import op
from ..core.constants import integers
from ..core.dims import Atom, Dim
from ..core.graph import Graph, Origin, Tensor, Type
from ..core.infer import describe_type
from ..core.lengths import ANCHORS, OLD_ROWS, QUERIES, STEP_LENGTHS, Lengths, query_bits
from ..core.marks import with_length
from ..errors import CompileError
from ..limits import MAX_ROUNDS
from ..program import Boundary, Feeds, Guard, Input, Output, Program
from .index_limits import find_index_limits
from .read_nodes import NodeReader
from .source import Source


def read(
    source: Source,
    inputs: list[Input],
    sample: Feeds | None = None,
    boundary: Boundary = None,
    sample_anchors: int | None = None,
) -> Program:
    facts: dict[Atom, Dim] = {}
    for _ in range(MAX_ROUNDS):
        graph = Graph(source.opsets, Lengths(facts))
        specs = [replace(spec) for spec in inputs]
        program = Program(source, graph, specs, [], boundary, (0, 0), sample, sample_anchors)
        outputs = NodeReader(source, graph).read(_Inputs(program).declare())
        facts = graph.lengths.all_facts()
        if not graph.lengths.found:
            break
    # Ties found in the last round allowed were used before they were in the inputs' shapes.
    unchecked = set(graph.lengths.found)
    graph.lengths.may_tie = lambda a, b: False
    program.outputs = [Output.whole(name, tensor) for name, tensor in outputs.items()]
    program.original = list(outputs.values())
    for atom, value in facts.items():
        if atom.args or atom in unchecked or not (isinstance(value, int) or dims.as_atom(value)):
            holds = op("Equal", integers(graph, dims.of(atom)), integers(graph, value))
            origin = Origin(-1, "the inputs", "lengths")
            program.guards.append(Guard(holds, origin, f"{atom.text} equals {value}"))
    find_index_limits(program)
    return program


class _Inputs:
    """Makes each input's tensors. A split or growing input is a Concat of two from the start."""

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
        program, first, tensors = self._program, specs[0], {}
        growing = first.role == "grow"
        axis = first.axis or 0
        old, new = self._atom(first, axis, " anchors"), self._atom(first, axis, " queries")
        program.rows = self._rows(first, old, new)
        values, lengths = query_bits(0)
        batches: dict[tuple[int, str | None], Dim] = {}
        for spec in specs:
            axis = spec.axis or 0
            atoms = self._atoms(spec, skip=axis)
            shape = self._shape(spec, atoms)
            kinds = [Type(spec.dtype, with_length(shape, axis, rows)) for rows in program.rows]
            spec.anchors = program.graph.input(
                spec.name, kinds[0], OLD_ROWS if growing else ANCHORS
            )
            spec.queries = program.graph.input(spec.name, kinds[1], values | lengths)
            for other, atom in atoms.items():
                home = (
                    (spec.queries, other, STEP_LENGTHS)
                    if growing
                    else (spec.anchors, other, ANCHORS)
                )
                self._lengths.declare(atom, *home)
                self._lengths.presumed_nonempty.append((atom,))
            if spec is first:
                self._lengths.declare(old, spec.anchors, axis, spec.anchors.varies)
                self._lengths.declare(new, spec.queries, axis, lengths)
            tensors[spec.name] = views.concat([spec.anchors, spec.queries], axis)
            for other, atom in atoms.items():  # rows that are cut together are batched together
                label = (other, self._lengths.labels.get(atom))
                if label[1] and batches.setdefault(label, shape[other]) != shape[other]:
                    self._lengths.equate(batches[label], shape[other])
        # A growing cache is proven by letting a step have no rows, so only the sum is nonempty.
        self._lengths.presumed_nonempty += [(old, new)] if growing else [(old,), (new,)]
        return tensors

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
