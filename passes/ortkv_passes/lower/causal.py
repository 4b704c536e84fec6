"""Gives attention a causal mask as two rows, in place of one for each query."""

from collections.abc import Container, Sequence

from ..ir import views
from ..ir.bounds import COMPARISONS
from ..ir.build import op, remake
from ..ir.constants import as_list, iota
from ..ir.graph import BOOL, FLOATS, Node, Tensor
from ..ir.marks import window, with_length
from ..ir.rewrite import Rewrite
from ..ops.attention.cached import CACHED_ATTENTION, CAUSAL_ATTENTION, CachedOperands
from ..program import EntryPoint, Program
from .mask_values import MaskValues, Side, pieces_of

_ENTRYWISE = {*COMPARISONS, *"Where And Or Xor Not Cast Add Sub Mul Neg Min Max".split()}  # noqa: SIM905
_MAX_DEPTH = 32
_ROWS, _KEYS = 2, 3


def flag_causal_masks(program: Program) -> Program:
    """Where it is proven that a mask's rows differ only in where the diagonal crosses them.

    CachedAttention(q, K, V, Where(And(column <= row, real), 0, low))
    ->  CausalAttention(q, K, V, concat(Where(real, 0, low), low), last=row)

    Every score gets the bias that it had, so rows that see no key give what they did.
    """
    rows = _CommonRows(MaskValues(program))

    def change(name: str, entry: EntryPoint) -> EntryPoint:
        pairs = program.attention if name == "compressed" else ()
        compressed = {entry.inputs[pair.keys] for pair in pairs}
        last_rows: dict[Tensor, Tensor] = {}

        def visit(_: Node, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
            node = outputs[0].node
            if node.op != CACHED_ATTENTION or not _has_whole_mask(node, compressed):
                return outputs
            given, bias = CachedOperands.of(node), node.operand(3)
            count, keys = bias.shape[_ROWS:]
            sides = [Side(lower, keys - count) for lower in (True, False)]
            masks = [rows.stacked(x, bias, sides) for x in (bias, given.shown) if x]
            if None in masks:
                return outputs
            final = views.slice_(bias, window(_ROWS, count - 1, count))  # which policies observe
            last_rows[final] = rows.of(bias, sides[0]) or final
            given = given._replace(bias=masks[0], shown=given.shown and masks[-1])
            last = iota(node.graph, keys - count, count)
            return [op(CAUSAL_ATTENTION, *given, last, **node.attrs)]

        roots = Rewrite().run([*entry.outputs.values()], visit)
        return entry.with_outputs([last_rows.get(x, x) for x in roots])

    return program.each_graph(change)


def _has_whole_mask(node: Node, compressed: Container[Tensor]) -> bool:
    """One that does not broadcast. Compressed keys are not declared with their true number."""
    given = CachedOperands.of(node)
    if given.bias is None or 1 in given.bias.shape[_ROWS:]:
        return False
    (keys,) = as_list(given.length) or [given.keys.shape[2]]
    keys += given.new_keys.shape[2] if given.new_keys else 0
    rows, columns = given.bias.shape[_ROWS:]
    return rows == given.queries.shape[1] and (columns == keys or given.keys in compressed)


class _CommonRows:
    """Finds the row that all the rows of a matrix agree with, on one side of its diagonal."""

    def __init__(self, values: MaskValues) -> None:
        self._values = values
        self._found: dict[tuple[Tensor, Side | None], Tensor | None] = {}

    def stacked(self, mask: Tensor, like: Tensor, sides: Sequence[Side]) -> Tensor | None:
        """A row for each side."""
        mask = views.broadcast(mask, (*mask.shape[:_ROWS], *like.shape[_ROWS:]))
        rows = [row for side in sides if (row := self.of(mask, side))]
        if len(rows) < len(sides) or mask.shape[_ROWS:] != like.shape[_ROWS:]:
            return None
        return views.unbroadcast(views.unbroadcast(views.concat(rows, _ROWS), 0), 1)

    def of(self, x: Tensor, side: Side | None, depth: int = 0) -> Tensor | None:
        """It has x's shape, but for the one row. With no side, the rows must agree everywhere."""
        if x.known_shape is None or depth > _MAX_DEPTH:
            return None
        if x.rank < 2 or x.shape[-2] == 1:
            return x
        if (x, side) not in self._found:
            row = self._uniform(x, side) or self._computed(x, side, depth + 1)
            fits = row and row.known_shape == with_length(x.shape, x.rank - 2, 1)
            self._found[x, side] = row if fits else None
        return self._found[x, side]

    def _uniform(self, x: Tensor, side: Side | None) -> Tensor | None:
        known = x.op in COMPARISONS or (x.value is not None and x.dtype in (BOOL, *FLOATS))
        values = self._values.of(x, side) if known else None
        if values is None or len(values) > 1:
            return None
        shape = with_length(x.shape, x.rank - 2, 1)
        return views.full(x.graph, min(values, default=0), x.dtype, shape)

    def _computed(self, x: Tensor, side: Side | None, depth: int) -> Tensor | None:
        def alike(operand: Tensor) -> bool:
            return (operand.known_shape or ())[-2:] == x.shape[-2:]

        node, down = x.node, x.rank - 2
        axis = node.attrs["window"].axis if x.op == "slice" else node.attrs.get("axis", 0)
        sides = [side if alike(operand) else None for operand in node.operands]
        if x.op in ("slice", "concat") and axis >= down:
            shifted = [piece for _, piece in pieces_of(x, side)] if side else []
            sides = [*shifted] or [None] * len(sides)
        elif x.op == "GatherElements" and axis % x.rank == x.rank - 1:
            sides = [None, None]
        elif x.op not in (*_ENTRYWISE, "slice", "concat", "repeat", "reshape"):
            return None
        if x.op == "reshape" and not alike(x.source):
            return None
        pairs = zip(node.operands, sides, strict=True)
        rows = [row for pair in pairs if (row := self.of(*pair, depth))]
        if len(rows) < len(sides):
            return None
        if x.op == "reshape":
            return views.reshape(rows[0], with_length(x.shape, down, 1))
        if x.op in ("slice", "concat", "repeat") and axis == down:
            return rows[0] if len(set(rows)) == 1 else None
        return remake(node, rows)[0]
