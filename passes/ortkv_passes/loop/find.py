"""Finds a model's own loop: outputs that are inputs with new rows joined on.

    present = concat(past, keys(x))

The graph is read with every length free. Its operators then tell which inputs have the new rows,
and which have all rows. Names play no part.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from onnx import GraphProto

from ortkv_format.loops import Extent, Loop, Past, Switch
from ortkv_format.manifest import InputAxis

from ..emit.manifest import dtype_name
from ..errors import CompileError
from ..frontend.read import read_with
from ..frontend.roles import assign_roles
from ..ir import dims
from ..ir.dims import Dim
from ..ir.graph import BOOL, FLOATS, VIEWS, Tensor
from ..ir.infer import describe_type
from ..ir.lengths import Lengths
from ..ir.protos import op_name
from ..ir.topology import Topology
from ..program import Program
from .fused import PastReader, capacities
from .opening import with_constants

_LOOKUPS = ("Gather", "GatherElements", "GatherND")
_MOST_SWITCHES = 2  # each costs up to four readings


class _Join(NamedTuple):
    past: str
    present: str
    axis: int | None = None  # None where old rows leave as new ones come, as a convolution's do
    old: Dim = 0
    new: Dim = 0
    kept: int = 0  # the most rows that the present has, if it is cut


class _Call(NamedTuple):
    """The graph as it was read."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    lengths: Lengths
    capacities: Mapping[str, int]

    @property
    def used(self) -> set[str]:
        """The inputs whose values count."""
        nodes = Topology(self.outputs.values()).nodes
        read = {*self.outputs.values(), *(x for node in nodes for x in node.operands)}
        return {name for name, x in self.inputs.items() if x in read}


def may_loop(graph: GraphProto) -> bool:
    """A quick test: besides others, some input and some output are of one type."""
    inputs, outputs = (
        [describe_type(v.type) for v in ends] for ends in (graph.input, graph.output)
    )
    return min(len(inputs), len(outputs)) > 1 and any(
        dtype == other and shape and not all(isinstance(n, int) for n in shape)
        for (dtype, shape, _), (other, _, _) in product(inputs, outputs)
        if dtype in FLOATS
    )


def find_loop(program: Program) -> Loop | None:
    """`program` is ready for `read`. The loop has no `new_rows` if their number is not free."""
    call = _read(program, {})
    if joins := _joins(call):
        return _described(call, joins, {}, None)
    for switch in _switches(program):
        call = _read(program, {switch.name: np.full([1] * switch.rank, switch.later)})
        if not (joins := _joins(call)):
            continue
        first = _read(program, {switch.name: np.full([1] * switch.rank, not switch.later)})
        if first.outputs and first.used.isdisjoint(join.past for join in joins):
            return _described(call, joins, _made_once(first, call, joins), switch)
    return None


def _read(program: Program, constants: Mapping[str, np.ndarray]) -> _Call:
    source = with_constants(program.source, constants)
    free = {value.name: None for value in source.proto.graph.input}
    program = replace(program, source=source, inputs=assign_roles(source, {"query": free}))
    try:
        program = read_with(program, PastReader)
    except CompileError:  # It has no loop then. If it cannot be read at all, `read` will say why.
        return _Call({}, {}, Lengths(), {})
    inputs = {s.name: s.tensors[0] for s in program.inputs if s.tensors[0].known_shape is not None}
    outputs = {output.name: output.named for output in program.outputs}
    return _Call(inputs, outputs, program.graph.lengths, capacities(source))


def _switches(program: Program) -> Iterator[Switch]:
    branches = any(op_name(node) == "If" for node in program.source.nodes)
    types = {v.name: describe_type(v.type) for v in program.source.proto.graph.input if branches}
    flags = [
        (name, len(shape))
        for name, (dtype, shape, _) in types.items()
        if dtype == BOOL and shape is not None and set(shape) <= {1}
    ]
    for (name, rank), later in product(flags[:_MOST_SWITCHES], (True, False)):
        yield Switch(name, rank, later)


def _joins(call: _Call) -> list[_Join]:
    """None at all, unless some grow, each has an input of its own and another output remains."""
    names = {x: name for name, x in call.inputs.items()}
    joins = []
    for present, y in call.outputs.items():
        x, *others = _moved_into(y)
        if x not in names or not names.keys().isdisjoint(others):
            continue
        if all(other.is_constant for other in others) or (x.dtype, x.rank) != (y.dtype, y.rank):
            continue
        whole = y.source if y.op == "slice" else y
        longer = [axis for axis in range(x.rank) if x.shape[axis] != whole.shape[axis]]
        if y.shape == x.shape:
            kept = max((_most(y.shape[axis]) for axis in longer), default=0)
            joins.append(_Join(names[x], present, kept=kept))
        elif len(longer) == 1 and not isinstance(old := x.shape[axis := longer[0]], int):
            new, kept = whole.shape[axis] - old, _most(y.shape[axis])
            joins.append(_Join(names[x], present, axis, old, new, kept))
    joins.sort(key=lambda join: join.axis is None)
    is_loop = len({join.past for join in joins}) == len(joins) < len(call.outputs)
    return joins if joins and is_loop and joins[0].axis is not None else []


def _most(length: Dim) -> int:
    """Where a length stops growing; 0 if it never does."""
    far, further = (
        dims.substitute(length, dict.fromkeys(dims.leaves(length), n)) for n in (1 << 28, 1 << 29)
    )
    return far if far == further and isinstance(far, int) else 0


def _moved_into(y: Tensor) -> list[Tensor]:
    """The tensors whose entries it is made of, from the front."""
    seen, pending = dict[Tensor, bool](), [y]
    while pending:
        if (x := pending.pop()) not in seen:
            seen[x] = moves = x.op in (*VIEWS, "Cast") and x.known_shape is not None
            pending += x.node.operands[::-1] * moves
    return [x for x, moves in seen.items() if not moves]


def _made_once(first: _Call, later: _Call, joins: list[_Join]) -> dict[str, str]:
    """Inputs that only later calls read, and the outputs that only the first computes, in order.

    Nothing in the graph links the two. The self-check runs the loop, and would see a wrong pair.
    """
    only_later = later.used - first.used - {join.past for join in joins}
    inputs = [name for name in later.inputs if name in only_later]
    outputs = [
        name
        for name, y in later.outputs.items()
        if (y.is_constant or y.op == "input") and not first.outputs[name].is_constant
    ]
    return dict(zip(inputs, outputs, strict=True)) if len(inputs) == len(outputs) else {}


def _described(
    call: _Call, joins: list[_Join], made_once: Mapping[str, str], switch: Switch | None
) -> Loop:
    own = {*made_once, *(join.past for join in joins)}
    axes = [
        (InputAxis(name, axis), dim)
        for name, x in call.inputs.items()
        for axis, dim in enumerate(x.shape)
        if name not in own
    ]
    new, totals = joins[0].new, {j.old + j.new for j in joins if j.axis is not None}
    new_rows = {at.input: at.axis for at, dim in axes[::-1] if dim == new and dims.leaves(new)}
    all_rows = {name: call.inputs[name].rank - 1 for name in _looked_up(call, totals)}
    all_rows = {name: axis for name, axis in all_rows.items() if name not in {*own, *new_rows}}
    all_rows |= {at.input: at.axis for at, dim in axes if _spans(call.lengths, dim, totals)}
    axes.sort(key=lambda pair: pair[0].input not in new_rows)

    def extent(dim: Dim) -> Extent | None:
        if isinstance(dim, int):
            return Extent(dim)
        multiples = ((dims.divide(dim, other), at) for at, other in axes if dims.leaves(other))
        return next((Extent(n, at) for n, at in multiples if isinstance(n, int)), None)

    def past(name: str, present: str, axis: int | None) -> Past:
        x, rows = call.inputs[name], Extent(call.capacities.get(name, 0))
        empty = [rows if a == axis else extent(dim) for a, dim in enumerate(x.shape)]
        if None in empty and name not in made_once and new_rows:
            raise CompileError(
                f"The model keeps its own cache in {name!r}, but no other input gives the length "
                f"of its axis {empty.index(None)}. Export the model with that axis fixed."
            )
        shape = tuple(each or Extent(0) for each in empty)
        return Past(name, present, dtype_name(x.dtype) or "", shape, name in made_once)

    pasts = [past(join.past, join.present, join.axis) for join in joins]
    pasts += [past(name, present, None) for name, present in made_once.items()]
    window = max(join.kept for join in joins)
    return Loop(tuple(pasts), dict(reversed(new_rows.items())), all_rows, switch, window)


def _looked_up(call: _Call, totals: set[Dim]) -> Iterator[str]:
    """Inputs that are read once for each of all rows, as in `mask[batch, row]`."""
    names = {x: name for name, x in call.inputs.items() if x.rank and dims.as_atom(x.shape[-1])}
    for node in Topology(call.outputs.values()).nodes:
        if node.op in _LOOKUPS and not totals.isdisjoint(node.operand(1).known_shape or ()):
            yield from (names[x] for x in _moved_into(node.operand(0)) if x in names)


def _spans(lengths: Lengths, dim: Dim, totals: set[Dim]) -> bool:
    """Whether an input's length is that of all rows, or is cut down to it."""
    return dim in totals or any(
        atom.kind == "min" and dim in atom.args and value in totals
        for atom, value in lengths.all_facts().items()
    )
