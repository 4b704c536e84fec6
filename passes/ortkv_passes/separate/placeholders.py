"""Rows of a table that take the place of marked growing rows, as an image's do in a prompt."""

from dataclasses import replace
from typing import NamedTuple

from ..ir import dims, views
from ..ir.build import cast, op, reduce
from ..ir.constants import integers, scalar
from ..ir.graph import BOOL, INT64, Tensor
from ..ir.marks import window, with_length
from ..ir.rewrite import Rewrite
from ..ir.topology import Topology
from ..program import Guard, Program
from .assume import Assumptions
from .take import Taker

_FITS = "the placeholders fit the rows that fill them, as a prompt's image tokens must its images"
_STAYS = (
    "a step changes no earlier placeholder's row. In a batch they are counted through all entries, "
    "so give all of them in one step"
)


class _Filling(NamedTuple):
    """`Where(marked, table[indices], others)`, each `[batch, rows, ...]`."""

    marked: Tensor
    table: Tensor
    indices: Tensor
    others: Tensor
    fits: Tensor | None = None  # a further condition for the original to run


def fill_placeholders(program: Program) -> Program:
    """Look up each marked row by its count, and guard that no step changes an earlier row's.

    ScatterND(x, NonZero(marked).T, table)  ->  Where(marked, Gather(table, CumSum(marked) - 1), x)

    The count runs through a batch, so a new mark in one entry could move the old rows of the next.
    """
    if not program.grows or program.reading.streams:
        return program
    guards: list[Guard] = []

    def filled(x: Tensor) -> Tensor | None:
        find = {"ScatterND": _scattered, "Where": _looked_up}.get(x.op)
        if not (find and x.on_queries and all(t.known_shape is not None for t in x.node.operands)):
            return None
        found = find(program, x)
        return _causal(program, found, x, guards) if found else None

    program = program.replacing(filled)
    return replace(program, guards=[*program.guards, *guards])


def _causal(program: Program, found: _Filling, x: Tensor, guards: list[Guard]) -> Tensor | None:
    graph, (old, new), table = x.graph, program.rows, found.table
    origin, zero = graph.origin, integers(graph, 0)
    indices = op("Where", found.marked, cast(found.indices, INT64), zero)
    inside = op("Less", indices, integers(graph, table.shape[0]))
    inside = op("And", inside, op("GreaterOrEqual", indices, zero))
    fits = op("Or", inside, op("Not", found.marked))
    fits = op("And", fits, found.fits) if found.fits else fits
    whole = op("Where", inside, indices, zero)  # or the Gather would fail before the guard
    before = Assumptions(program, lambda _: False).without_queries(whole)
    whole, fits = _without_tiles([whole, fits])
    graph.origin = origin
    if before is None or before.shape != with_length(whole.shape, 1, old):
        return None
    stays = op("Equal", views.slice_(whole, window(1, 0, old)), before)
    guards += [Guard(fits, origin, _FITS), Guard(stays, origin, _STAYS)]
    indices = views.concat([before, views.slice_(whole, window(1, old, old + new))], 1)
    spare = views.full(graph, 0, table.dtype, with_length(table.shape, 0, 1))  # it may have no row
    rows = views.reshape(op("Gather", views.concat([table, spare], 0), indices), found.others.shape)
    return views.reshape(op("Where", found.marked, rows, found.others), x.shape)


def _without_tiles(tensors: list[Tensor]) -> list[Tensor]:
    """The same, computed over all rows at once, so that `separate` makes no guess about them."""
    joined = Topology(tensors, lambda x: x.joined).given
    hidden = {x: x.graph.view("barrier", [x], x.dtype, x.shape) for x in joined}
    return Rewrite(hidden).run(tensors)


def _scattered(program: Program, x: Tensor) -> _Filling | None:
    """PyTorch's `masked_scatter` and `x[marked] = table`, on whole rows."""
    others, places, table = x.node.operands
    plain = x.node.attrs.get("reduction", b"none") == b"none"
    if not plain or places.op != "transpose" or places.source.op != "NonZero":
        return None
    marked, width = places.source.source, others.shape[-1]
    if marked.dtype != BOOL or marked.known_shape not in (others.shape, others.shape[:-1]):
        return None
    marked = views.reshape(marked, (*marked.shape, 1)[: others.rank])
    marked = views.unbroadcast(marked, others.rank - 1)
    takes_fewer = False
    while (
        table.on_queries and table.op in ("reshape", "slice", "Expand") and table.source.known_shape
    ):
        if table.op == "slice":
            rows = table.node.attrs["window"]
            if (rows.axis, rows.outer, rows.start) != (0, 1, 0):
                return None
            takes_fewer = dims.mentions(rows.stop, places.shape[0])
        elif table.op == "Expand" and not table.shape[1:] == table.source.shape[1:] == (width,):
            return None
        table = table.source
    count = dims.divide(dims.product(table.shape), width)
    if table.on_queries or count is None or marked.shape[-1] != 1:
        return None
    if (by_rows := _by_rows(program, others)) is None or by_rows.shape[2] != width:
        return None
    marked = views.reshape(marked, with_length(by_rows.shape, 2, 1))
    flags, graph = cast(marked, INT64), x.graph
    counts = reduce("ReduceSum", flags, [1], keepdims=1)
    earlier = op("CumSum", counts, scalar(graph, 0, INT64), exclusive=1)
    indices = op("Add", earlier, op("CumSum", flags, scalar(graph, 1, INT64), exclusive=1))
    fits = None
    if not takes_fewer:  # Before all are there, only the first marked entry's rows are known.
        is_whole = op("Equal", reduce("ReduceSum", counts, [0], 1), integers(graph, count))
        fits = op("Or", is_whole, op("Equal", op("Mul", earlier, counts), integers(graph, 0)))
    return _Filling(marked, views.reshape(table, (count, width)), indices, by_rows, fits)


def _looked_up(program: Program, x: Tensor) -> _Filling | None:
    """A count that is written out. One that keeps to each entry of the batch is causal as it is."""
    marked, found, others = x.node.operands
    if not found.shape == others.shape == x.shape:
        return None
    while found.op == "reshape":
        found = found.source
    if found.op not in ("Gather", "GatherND") or any(found.node.attrs.values()):
        return None
    table, indices = found.node.operands
    if table.on_queries or not (table.known_shape and indices.known_shape):
        return None
    if (found.op == "GatherND" and indices.shape[-1] != 1) or not (
        rows := _by_rows(program, others)
    ):
        return None
    each = dims.divide(dims.product(indices.shape), dims.product(rows.shape[:2]))
    marked = views.reshape(views.broadcast(marked, x.shape), rows.shape)
    marked = views.unbroadcast(marked, 2) if each == 1 else marked
    if each != marked.shape[2] or all(node.op != "CumSum" for node in Topology([indices]).nodes):
        return None
    indices = views.reshape(indices, marked.shape)
    is_causal = not Taker().take(indices, window(1, 0, program.rows.old)).on_queries
    return None if is_causal else _Filling(marked, table, indices, rows)


def _by_rows(program: Program, x: Tensor) -> Tensor | None:
    """x as `[batch, rows, entries]`. Where its axes are folded, they are in the inputs' order."""
    total = dims.total(program.rows)
    first = next(spec for spec in program.inputs if spec.role == "grow")
    front = first.tensors[0].shape[: first.axis]
    batch = dims.product(x.shape[: x.shape.index(total)] if total in x.shape else front)
    entries = dims.divide(dims.product(x.shape), batch * total)
    return None if entries is None else views.reshape(x, (batch, total, entries))
