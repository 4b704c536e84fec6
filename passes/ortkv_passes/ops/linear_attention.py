"""Finds linear attention in a Scan's body, for ONNX Runtime's kernel of it.

That passes over the state once for each row, and on a GPU takes one launch for all the rows.
"""

from collections.abc import Iterator, Sequence

from ..ir import dims, views
from ..ir.attributes import Note
from ..ir.build import build
from ..ir.graph import FLOAT, Node, Tensor, commuted
from ..ir.rewrite import Rewrite
from ..program import Program
from ..rules.recurrences import Recurrence, recurrence
from ..rules.reductions import reduced_axes
from ..rules.scans import Body

_KERNEL = "com.microsoft::LinearAttention"
_RULES = {(0, 0): "linear", (1, 0): "gated", (0, 1): "delta", (1, 1): "gated_delta"}
# The Scan's operands that are the queries, keys and values, the decay's logarithm, and beta.
Operands = tuple[int, int, int, int | None, int | None]


def fuse_linear_attention(program: Program) -> Program:
    """Scan(S = exp(g) S + k' beta (v - k S), y = q S)  ->  LinearAttention(q, k, v, S, g, beta)

    The decay, and the correction with `beta`, may each be absent.
    """

    def visit(_: Node, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        node = outputs[0].node
        found = recurrence(node) if node.op == "Scan" and outputs == node.outputs else None
        if not found or (len(found.firsts), len(found.results)) != (1, 1):
            return outputs
        if node.operand(0).rank != 4 or node.operand(0).dtype != FLOAT:
            return outputs
        operands = next(_Turn(node.attrs[Note.BODY], found).readings(), None)
        return _fused(found, operands) if operands else outputs

    return program.rewritten(lambda roots: Rewrite().run(roots, visit))


def _fused(found: Recurrence, operands: Operands) -> list[Tensor]:
    node, state = found.node, found.firsts[0]
    batch, heads = state.shape[:2]

    def packed(index: int) -> Tensor:
        x = _time_and_batch_swapped(node.operand(index))
        return views.reshape(x, (batch, x.shape[1], dims.product(x.shape[2:])))

    q, k, v, decay, beta = (None if index is None else packed(index) for index in operands)
    rule = _RULES[decay is not None, beta is not None].encode()
    attrs = {"q_num_heads": heads, "kv_num_heads": heads, "scale": 1.0, "update_rule": rule}
    y, last = build(node.graph, _KERNEL, [q, k, v, state, decay, beta], attrs, 2)
    y = views.reshape(y, (batch, y.shape[1], *node.outputs[1].shape[2:]))
    return [last, _time_and_batch_swapped(y)]


def _time_and_batch_swapped(x: Tensor) -> Tensor:
    return views.transpose(x, [1, 0, *range(2, x.rank)])


class _Turn:
    """A body whose state is `[batch, heads, key, value]`. Each method yields the ways it fits."""

    def __init__(self, body: Body, found: Recurrence) -> None:
        self._state, (self._next, self._result) = body.inputs[0], body.outputs
        self._rows = {body.inputs[index]: index for index in found.rows}
        self._key, self._value = self._state.shape[2:]

    def readings(self) -> Iterator[Operands]:
        shape = self._state.shape
        if dims.static(shape[1:]) is None or self._result.shape[:1] != shape[:1]:
            return
        for q in self._recalls(self._result, self._next):
            for kept, written in commuted(self._next, "Add"):
                for decay in self._decays(kept):
                    for k, values in self._outer_products(written):
                        yield from ((q, k, v, decay, b) for v, b in self._values(values, kept, k))

    def _row(self, x: Tensor, *last: dims.Dim) -> Iterator[int]:
        """The operand whose row this is, as `[batch, heads, *last]`."""
        batch, heads = self._state.shape[:2]
        source = _before_reshapes(x)
        if x.known_shape == (batch, heads, *last) and source.shape[:1] == (batch,):
            yield from [self._rows[source]] if source in self._rows else ()

    def _decays(self, kept: Tensor) -> Iterator[int | None]:
        if kept is self._state:
            yield None
        for state, factor in commuted(kept, "Mul"):
            if state is self._state and (power := _before_reshapes(factor)).op == "Exp":
                logarithm = views.reshape(power.source, factor.shape)
                yield from (*self._row(logarithm, 1, 1), *self._row(logarithm, self._key, 1))

    def _outer_products(self, x: Tensor) -> Iterator[tuple[int, Tensor]]:
        pairs = [x.node.operands] if x.op == "MatMul" else commuted(x, "Mul")
        for column, row in pairs:
            if row.known_shape == (*self._state.shape[:2], 1, self._value):
                yield from ((k, row) for k in self._row(column, self._key, 1))

    def _values(self, x: Tensor, kept: Tensor, k: int) -> Iterator[tuple[int, int | None]]:
        yield from ((v, None) for v in self._row(x, 1, self._value))
        product = _before_reshapes(x)
        for error, rate in commuted(product, "Mul"):
            if error.op != "Sub" or {t.known_shape for t in error.node.operands} != {product.shape}:
                continue
            wanted, recalled = error.node.operands
            by_head = self._state.shape[:2]
            if k in self._recalls(recalled, kept) and rate.rank == product.rank:
                is_by_head = rate.shape == (*by_head, *[1] * (rate.rank - 2))
                for v in self._row(views.reshape(wanted, x.shape), 1, self._value):
                    betas = self._row(views.reshape(rate, by_head)) if is_by_head else ()
                    yield from ((v, beta) for beta in betas)

    def _recalls(self, x: Tensor, state: Tensor) -> Iterator[int]:
        """The row that x multiplies a state by."""
        x = _before_reshapes(x)
        if x.op == "MatMul" and x.node.operand(1) is state:
            yield from self._row(x.source, 1, self._key)
        if x.op == "ReduceSum" and [*(reduced_axes(x.node) or ())] == [2]:
            for whole, column in commuted(x.source, "Mul"):
                yield from self._row(column, self._key, 1) if whole is state else ()


def _before_reshapes(x: Tensor) -> Tensor:
    """And before transposes that leave the entries in their order."""
    while x.op in ("reshape", "transpose") and x.source.known_shape is not None:
        moving = [axis for axis in x.node.attrs.get("perm", ()) if x.source.shape[axis] != 1]
        if moving != sorted(moving):
            break
        x = x.source
    return x
