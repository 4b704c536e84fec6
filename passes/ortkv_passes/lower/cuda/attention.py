"""Lowers attention to ONNX Runtime's fused kernels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...ir import dims, views
from ...ir.build import cast
from ...ir.constants import as_list
from ...ir.graph import FLOAT, Node, Tensor
from ...ir.marks import window, with_length
from ...ir.rewrite import Rewrite
from ...ir.topology import Topology
from ...ops.attention.cached import CACHED_ATTENTION, CachedOperands
from ...ops.attention.neutral import blind_rows
from ...program import EntryPoint, Program
from ..halves import narrowed, read_as
from ..mask_values import MaskValues
from .call import Call
from .empty import attend_with_a_row, may_be_empty
from .fixed import attend_to_all
from .growing import attend_to_written
from .guards import guarded
from .kernels import Scoring
from .opset import has_standard_attention
from .write import WRITE

_SWAP_HEADS_AND_ROWS = (0, 2, 1, 3)
_ASSUMES = "no score is NaN or infinite, and a row that is shown a key sees one"
_COPIES = "Each step copies the keys and values. CUDA reads them in place at opset 24, not {}."


def fuse_attention(program: Program) -> Program:
    """CachedAttention(q, K, V, mask, k, v, n)  ->  Attention(q, K', V', n + rows, is_causal=1)

    `K'` is the buffer after the step's write. Where a kernel may differ from the original for
    some values, the graphs gain a guard.
    """
    values, conditions = MaskValues(program), dict[str, list[Tensor]]()
    grows = any(slot.rows for slot in program.cache.values())
    names = {pair.keys for pair in program.attention}
    compressible = {x for x, slot in program.cache.items() if slot.name in names and not slot.rows}
    standard = has_standard_attention(program.graph)

    def change(name: str, entry: EntryPoint) -> EntryPoint:
        roots, rewrite = [*entry.outputs.values()], Rewrite()
        topology, conditions[name] = Topology(roots), []
        writes = {x.source: x for x in roots if x.op == WRITE and standard}
        shared = grows and name != "prime", values, conditions[name]

        def visit(old: Node, remade: Sequence[Tensor]) -> Sequence[Tensor]:
            node = remade[0].node
            if not old.op == node.op == CACHED_ATTENTION:
                return remade
            scoring = Scoring(node.attrs["scale"], node.attrs.get("cap"))
            if scoring.cap and not standard:
                return remade
            given = _in_model_precision(node, read_as(old.outputs[0], topology))
            if name == "compressed" and _cache_input(given.keys) in compressible:
                given = _as_compressed(given)
            q = views.transpose(given.queries, _SWAP_HEADS_AND_ROWS)
            call = Call(q, *given[1:4], given.shown, scoring, blind_rows(node), *shared)
            written = rewrite.run([writes[x] for x in given[1:3] if x in writes])
            result = views.transpose(_fused(program, call, given, written), _SWAP_HEADS_AND_ROWS)
            return [cast(result, FLOAT)]

        return entry.with_outputs(rewrite.run(roots, visit))

    notes = [_COPIES.format(program.graph.opset)] if grows and not standard else []
    program = replace(program.each_graph(change), notes=[*program.notes, *notes])
    return guarded(program, conditions, _ASSUMES)


def _fused(program: Program, call: Call, given: CachedOperands, written: list[Tensor]) -> Tensor:
    new, may_lack_rows = (given.new_keys, given.new_values), may_be_empty(program, call.q.shape[2])
    (old,) = as_list(given.length) or [given.keys.shape[2]]
    is_written = tuple(x.node.operand(1) for x in written) == new
    if is_written and call.q.shape[0] == call.k.shape[0] and not may_lack_rows:
        total = old + written[0].node.operand(1).shape[2]
        return attend_to_written(replace(call, k=written[0], v=written[1]), old, total)
    k, v = (_joined(x, old, rows) for x, rows in zip((call.k, call.v), new, strict=True))
    call = replace(call, k=k, v=v)
    if may_lack_rows:
        return attend_with_a_row(call, and_a_key=may_be_empty(program, k.shape[2]))
    return attend_to_all(call)


def _cache_input(x: Tensor) -> Tensor:
    return x.source if x.op == "Cast" else x


def _as_compressed(given: CachedOperands) -> CachedOperands:
    """Such keys are declared with the anchors' length. Their bias has the true one."""
    assert given.bias is not None
    kept = given.bias.shape[3] - (given.new_keys.shape[2] if given.new_keys else 0)
    keys, values = (views.reshape(x, with_length(x.shape, 2, kept)) for x in given[1:3])
    return given._replace(keys=keys, values=values)


def _joined(held: Tensor, used: dims.Dim, new: Tensor | None) -> Tensor:
    """The kernels read one run of keys, so a second costs a copy."""
    held = views.slice_(held, window(2, 0, used))
    if new is None:
        return held
    front = tuple(map(dims.broadcast, held.shape[:2], new.shape[:2]))
    return views.concat([views.broadcast(x, front + x.shape[2:]) for x in (held, new)], 2)


def _in_model_precision(node: Node, dtype: int) -> CachedOperands:
    """The operands in the 16 bits that the result is rounded to, if they all came from those."""
    given = CachedOperands.of(node)
    found: dict[str, Any] = {name: narrowed(x, dtype) for name, x in given.by_width.items()}
    return given._replace(**found) if all(found.values()) else given
