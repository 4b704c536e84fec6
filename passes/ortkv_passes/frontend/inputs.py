"""Making each input's tensors. A split or growing input is a Concat of two from the start."""

from dataclasses import replace
from typing import Any

from ..errors import CompileError
from ..ir import dims, views
from ..ir.dims import Atom, Dim
from ..ir.graph import FLOATS, Measure, Tensor, Type
from ..ir.infer import describe_type
from ..ir.marks import with_length
from ..ir.stage import NEW_ROW_COUNT, NEW_ROWS, Cause, Stage, known_at
from ..program import Input, JoinedRows, Program


def declare_inputs(program: Program) -> tuple[Program, dict[str, Tensor]]:
    """The program with its inputs' tensors, and by name the whole tensors that nodes read."""
    maker = _InputMaker(program)
    tensors = maker.declare()
    inputs = [*maker.inputs.values()]
    return replace(program, inputs=inputs, rows=maker.rows, sample_lengths=maker.seen), tensors


class _InputMaker:
    def __init__(self, program: Program) -> None:
        self._program, self._graph, self._lengths = program, program.graph, program.graph.lengths
        self._types = {v.name: describe_type(v.type)[2] for v in program.source.proto.graph.input}
        self.inputs = {spec.name: spec for spec in program.inputs}
        self.rows: JoinedRows = program.rows
        self.seen: dict[Atom, Dim] = {}  # in the sample

    def declare(self) -> dict[str, Tensor]:
        specs, tensors = self._program.inputs, {}
        for spec in (spec for spec in specs if spec.role == "anchor"):
            x = tensors[spec.name] = self._plain(spec, Cause(Stage.ANCHORS), Cause(Stage.ANCHORS))
            self._set(spec, anchors=x)
        joined = [spec for spec in specs if spec.is_joined]
        if self._program.reading.streams:
            tensors |= {spec.name: self._signal(spec) for spec in joined}
        elif joined:
            tensors |= self._joined(joined)
        for spec in (spec for spec in specs if spec.role == "query"):
            values = Cause(Stage.QUERIES, spec.name)
            x = tensors[spec.name] = self._plain(spec, values, values._replace(aspect="lengths"))
            self._set(spec, queries=x)
        self._lengths.may_tie = self._may_tie
        return tensors

    def _set(self, spec: Input, **changes: Any) -> None:
        self.inputs[spec.name] = replace(self.inputs[spec.name], **changes)

    def _atom(self, spec: Input, axis: int, suffix: str = "") -> Atom:
        atom = Atom(f"{spec.name}[{axis}]{suffix}")
        symbol = spec.declared[axis] if spec.declared else None
        if isinstance(symbol, str) and not suffix:
            self._lengths.labels[atom] = symbol
        self._lengths.of_inputs.append(atom)
        if self._program.sample and spec.name in self._program.sample and not suffix:
            self.seen[atom] = self._program.sample[spec.name].shape[axis]
        return atom

    def _atoms(self, spec: Input, skip: int | None = None) -> dict[int, Atom]:
        free = [a for a, dim in enumerate(spec.declared or ()) if not isinstance(dim, int)]
        return {axis: self._atom(spec, axis) for axis in free if axis != skip}

    def _shape(self, spec: Input, atoms: dict[int, Atom]) -> tuple[Dim, ...]:
        free = {axis: self._lengths.resolve(dims.of(atom)) for axis, atom in atoms.items()}
        fixed = [dim if isinstance(dim, int) else 0 for dim in spec.declared or ()]
        return tuple(free.get(axis, dim) for axis, dim in enumerate(fixed))

    def _plain(self, spec: Input, values: Cause, lengths: Cause) -> Tensor:
        atoms = self._atoms(spec)
        shape = None if spec.declared is None else self._shape(spec, atoms)
        kind = Type(spec.dtype, shape, self._types[spec.name])
        tensor = self._graph.input(spec.name, kind, frozenset([values, lengths]))
        for axis, atom in atoms.items():
            self._graph.declare(atom, Measure(tensor, axis), frozenset([lengths]))
            self._lengths.presumed_nonempty.append((atom,))
        return tensor

    def _signal(self, spec: Input) -> Tensor:
        """A growing input for all time. `carry_state` makes steps of it."""
        atoms, causes = self._atoms(spec), frozenset([NEW_ROWS, NEW_ROW_COUNT])
        tensor = self._graph.input(spec.name, Type(spec.dtype, self._shape(spec, atoms)), causes)
        for axis, atom in atoms.items():
            is_time = axis == spec.axis
            known = frozenset([NEW_ROW_COUNT]) if is_time else known_at(Stage.BATCH)
            self._graph.declare(atom, Measure(tensor, axis), known)
            if is_time:
                self._lengths.of_stream.add(atom)
                self._lengths.least.setdefault(atom, 1)
            else:
                self._lengths.presumed_nonempty.append((atom,))
        self._set(spec, queries=tensor)
        return tensor

    def _joined(self, specs: list[Input]) -> dict[str, Tensor]:
        first = specs[0]
        old, new = (self._atom(first, first.axis or 0, side) for side in (" anchors", " queries"))
        self.rows = self._rows(first, old, new)
        batches: dict[tuple[int, str], Dim] = {}
        tensors = {}
        for spec in specs:
            axis = spec.axis or 0
            atoms = self._atoms(spec, skip=axis)
            anchors, queries = self._two_sides(spec, atoms)
            if spec is first:
                self._graph.declare(old, Measure(anchors, axis), anchors.causes)
                self._graph.declare(new, Measure(queries, axis), frozenset([NEW_ROW_COUNT]))
            tensors[spec.name] = views.concat(
                [self._widened(spec, anchors, queries), queries], axis
            )
            for other, atom in atoms.items():
                label = self._lengths.labels.get(atom)
                if label and label == (spec.declared or ())[axis] and spec.role == "grow":
                    self._lengths.equate(queries.shape[other], dims.total(self.rows))
                elif label:  # rows that are cut together are batched together
                    batch = batches.setdefault((other, label), queries.shape[other])
                    self._lengths.equate(batch, queries.shape[other])
        # A growing cache is proven by letting a step have no rows, so only the sum is nonempty.
        growing = first.role == "grow"
        self._lengths.presumed_nonempty += [(old, new)] if growing else [(old,), (new,)]
        return tensors

    def _two_sides(self, spec: Input, atoms: dict[int, Atom]) -> tuple[Tensor, Tensor]:
        graph, (old, new), growing = self._graph, self.rows, spec.role == "grow"
        shape, axis = self._shape(spec, atoms), spec.axis or 0
        earlier = tuple(old if growing and dim == old + new else dim for dim in shape)
        kinds = [
            Type(spec.dtype, with_length(s, axis, n)) for s, n in ((earlier, old), (shape, new))
        ]
        stage = Stage.OLD_ROWS if growing else Stage.ANCHORS
        anchors = graph.input(spec.name, kinds[0], known_at(stage))
        queries = graph.input(spec.name, kinds[1], frozenset([NEW_ROWS, NEW_ROW_COUNT]))
        self._set(spec, anchors=anchors, queries=queries)
        for other, atom in atoms.items():
            tensor, stage = (queries, Stage.BATCH) if growing else (anchors, Stage.ANCHORS)
            graph.declare(atom, Measure(tensor, other), known_at(stage))
            self._lengths.presumed_nonempty.append((atom,))
        return anchors, queries

    def _widened(self, spec: Input, anchors: Tensor, queries: Tensor) -> Tensor:
        """The old rows of a square mask. They were given before the new columns were: hidden."""
        for axis in range(anchors.rank):
            if axis != spec.axis and anchors.shape[axis] != queries.shape[axis]:
                self._set(spec, columns=axis)
                flag, number = self._program.reading.hidden
                value = number if anchors.dtype in FLOATS else flag
                shape = with_length(anchors.shape, axis, self.rows.new)
                hidden = views.full(anchors.graph, value, anchors.dtype, shape)
                anchors = views.concat([anchors, hidden], axis)
        return anchors

    def _rows(self, spec: Input, old: Atom, new: Atom) -> JoinedRows:
        program, boundary = self._program, self._program.reading.boundary
        total = (spec.declared or ())[spec.axis or 0]
        anchors: Dim = boundary if isinstance(boundary, int) else dims.of(old)
        if isinstance(boundary, tuple):
            anchors = dims.of(Atom(f"{boundary[0]}[{boundary[1]}]"))
        if program.sample:
            count = program.sample[spec.name].shape[spec.axis or 0]
            known = dims.substitute(anchors, self.seen)
            rows = known if isinstance(known, int) else program.anchors or count // 2
            self.seen |= {old: rows, new: count - rows}
        queries = total - anchors if isinstance(total, int) else dims.of(new)
        if isinstance(queries, int) and queries < 1:
            raise CompileError(
                f"{spec.name!r} has {total} rows, so {anchors} anchors leave no query."
            )
        return JoinedRows(self._lengths.resolve(anchors), self._lengths.resolve(queries))

    def _may_tie(self, a: Dim, b: Dim) -> bool:
        """Lengths that are broadcast together are equal, unless one may well be 1."""
        seen = [dims.substitute(dim, self.seen) for dim in (a, b)]
        if dims.static(seen) and seen != [1, 1]:
            return seen[0] == seen[1]
        first, second = dims.as_atom(a), dims.as_atom(b)
        if first is None or second is None or first.args or second.args:
            return True
        one_side = self._lengths.on_queries(a) == self._lengths.on_queries(b)
        return one_side or self._lengths.labels.get(first) == self._lengths.labels.get(second)
