"""The readings to try, where a model leaves open what its inputs mean."""

from dataclasses import replace

import numpy as np

from ..errors import CompileError
from ..ir import dims
from ..ir.dims import Dim
from ..ir.graph import Node
from ..ir.topology import Topology
from ..program import Boundary, Hidden, Input, Program, Reading
from .read import read

_MAX_CANDIDATES = 6
_MAX_GUESSED_ROWS = 1 << 16  # Each is probed at its size. Larger ones tend to mean "no limit".
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_OTHER_CONVENTIONS = (Hidden(1, 0.0), Hidden(1, 1.0))


def first_readings(program: Program) -> list[Reading]:
    """The least binding first. Only a split input has several."""
    split = next((spec for spec in program.inputs if spec.role == "split"), None)
    return [Reading(boundary) for boundary in (_boundaries(program, split) if split else [None])]


def further_readings(program: Program) -> list[Reading]:
    """Those suggested by a program that was just read: a square mask may hide with any value."""
    has_mask = any(spec.columns is not None for spec in program.inputs)
    untried = _OTHER_CONVENTIONS if has_mask and program.reading == Reading() else ()
    return [Reading(hidden=hidden) for hidden in untried]


def _boundaries(program: Program, split: Input) -> list[Boundary]:
    """Where its anchors may end, going by what the graph does with that axis."""
    whole = [replace(s, role="query", axis=None) if s.is_joined else s for s in program.inputs]
    program, anchors = read(replace(program, inputs=whole)), program.anchors
    joined = next(
        spec.queries for spec in program.inputs if spec.name == split.name and spec.queries
    )
    total = joined.shape[split.axis or 0]
    fixed = isinstance((split.declared or ())[split.axis or 0], int)
    found: list[Boundary] = [] if fixed else [None]
    numbers = [anchors] if anchors is not None else []
    offsets = [n for node in Topology(program.original).nodes for n in _offsets(node, total)]
    numbers += [n for n in offsets if fixed or n <= _MAX_GUESSED_ROWS]
    for spec in program.inputs:
        for axis, dim in enumerate(spec.anchors.known_shape or () if spec.anchors else ()):
            if isinstance(dim, int):
                numbers += [dim] * (fixed and dim > 1)
            elif dim not in joined.shape and dims.as_atom(dim) == dims.Atom(f"{spec.name}[{axis}]"):
                found.append((spec.name, axis))
    found += [n for n in numbers if n > 0 and (not isinstance(total, int) or n < total)]
    if not found:
        raise CompileError(
            f"Axis {split.axis} of {split.name!r} is fixed at {total}, and the graph does not say "
            "where its anchors end. Give their number with --anchors."
        )
    return [anchors] if fixed and anchors else list(dict.fromkeys(found))[:_MAX_CANDIDATES]


def _offsets(node: Node, total: Dim) -> list[int]:
    """The fixed positions at which a node treats the rows of an axis of that length differently."""
    x = node.outputs[0]
    if node.op == "slice" and x.source.shape[node.attrs["window"].axis] == total:
        ends = node.attrs["window"].offsets
        atoms = [atom for end in ends for monomial, _ in dims.terms(end) for atom in monomial]
        return [
            n for n in (*ends, *(arg for atom in atoms for arg in atom.args)) if isinstance(n, int)
        ]
    if node.op in _COMPARISONS and total in (x.known_shape or ()):
        limits = [t.fill for t in node.operands if t.fill is not None and t.bounds]
        return [int(limit) + shift for limit in limits for shift in (0, 1)]
    if x.value is not None and x.rank and x.shape[-1] == total and x.value.size:
        row = x.value[(0,) * (x.rank - 1)]
        changes = np.flatnonzero(row[1:] != row[:-1]) + 1
        return changes.tolist() if len(changes) == 1 else []
    return []
