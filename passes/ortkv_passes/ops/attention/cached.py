"""`ortkv.CachedAttention`, which never builds the score matrix and never copies the cache."""

from collections.abc import Container
from enum import IntEnum, auto
from typing import NamedTuple

from ...ir import dims, views
from ...ir.build import op, remake
from ...ir.constants import integers
from ...ir.graph import Node, Tensor
from ...ir.marks import Mark
from ...ir.registry import RESULTS
from ...ir.stage import Stage
from ...program import Program
from ...rules.cost import MULTIPLICATIONS, OTHER_STEPS
from .neutral import ATTENTION, result_type

CACHED_ATTENTION = "ortkv::CachedAttention"
CAUSAL_ATTENTION = "ortkv::CausalAttention"  # the same operands, and then `last`
RESULTS[CACHED_ATTENTION] = RESULTS[CAUSAL_ATTENTION] = result_type
MULTIPLICATIONS[CACHED_ATTENTION] = MULTIPLICATIONS[ATTENTION]
OTHER_STEPS[CACHED_ATTENTION] = OTHER_STEPS[CAUSAL_ATTENTION] = OTHER_STEPS[ATTENTION]
_SWAP_HEADS_AND_ROWS = (0, 2, 1, 3)
_TOKENS = 2


class CachedOperands(NamedTuple):
    queries: Tensor  # [batch, rows, heads, width]; the others have heads before rows
    keys: Tensor
    values: Tensor
    bias: Tensor | None = None
    new_keys: Tensor | None = None
    new_values: Tensor | None = None
    length: Tensor | None = None  # the rows in use, if `keys` has spare ones
    shown: Tensor | None = None

    @property
    def by_width(self) -> dict[str, Tensor]:
        """The queries, keys and values, whose last axis is a head's width."""
        names = "queries", "keys", "values", "new_keys", "new_values"
        return {name: x for name in names if (x := getattr(self, name))}

    @classmethod
    def of(cls, node: Node) -> "CachedOperands":
        return cls(node.operand(0), node.operand(1), node.operand(2), *node.inputs[3:8])


class _Home(IntEnum):
    """Where some keys lie. Those that rank highest are read in place."""

    COMPUTED = auto()
    FIXED_CACHE = auto()
    GROWING_CACHE = auto()


def attend_in_place(program: Program) -> Program:
    """Give attention the cache where it lies, with this call's keys and values beside it.

    Attention(q, concat(slice(K, 0:n), k), ...)  ->  CachedAttention(q, K, ..., k, ..., n)
    """
    return program.replacing(lambda x: _in_place(x, program.cache))


def _in_place(x: Tensor, cache: Container[Tensor]) -> Tensor | None:
    if x.op == "repeat" and (inner := _in_place(x.source, cache)):  # equal queries, found only now
        return remake(x.node, [inner])[0]
    if x.op != ATTENTION:
        return None
    (q, k, v), bias, shown = x.node.operands[:3], x.node.optional(3), x.node.optional(4)
    new_k = new_v = length = None
    if _along_tokens(k) and _along_tokens(v) and views.concat_mark(k) == views.concat_mark(v):
        keys, values = k.node.operands, v.node.operands
        homes = [min(_home(t, cache) for t in pair) for pair in zip(keys, values, strict=True)]
        if max(homes) is not _Home.COMPUTED:
            main = homes.index(max(homes))
            bias, shown = (_columns_first(m, views.concat_mark(k), main) for m in (bias, shown))
            k, v = keys.pop(main), values.pop(main)
            new_k, new_v = views.concat(keys, _TOKENS), views.concat(values, _TOKENS)
    if _home(k, cache) is _home(v, cache) is _Home.GROWING_CACHE and k.shape[2] == v.shape[2]:
        k, v, length = k.source, v.source, integers(x.graph, k.shape[_TOKENS])
    q = views.transpose(q, _SWAP_HEADS_AND_ROWS)
    result = op(CACHED_ATTENTION, q, k, v, bias, new_k, new_v, length, shown, **x.node.attrs)
    return views.transpose(result, _SWAP_HEADS_AND_ROWS)


def _columns_first(mask: Tensor | None, tokens: Mark, index: int) -> Tensor | None:
    if mask is None or index == 0 or mask.shape[3] == 1:
        return mask
    blocks = [views.slice_(mask, columns.on(3)) for columns in tokens.windows()]
    return views.concat([blocks.pop(index), *blocks], 3)


def _along_tokens(x: Tensor) -> bool:
    return x.op == "concat" and (x.node.attrs["axis"], x.node.attrs["outer"]) == (_TOKENS, 1)


def _home(x: Tensor, cache: Container[Tensor]) -> _Home:
    if x in cache:
        return _Home.FIXED_CACHE
    if x.op != "slice" or x.source not in cache or x.source.stage is not Stage.OLD_ROWS:
        return _Home.COMPUTED
    rows, capacity = x.node.attrs["window"], dims.as_atom(x.source.shape[_TOKENS])
    in_use = rows[:2] == (_TOKENS, 1) and rows.start == 0
    return (
        _Home.GROWING_CACHE
        if in_use and capacity and capacity.kind == "measured"
        else _Home.COMPUTED
    )
