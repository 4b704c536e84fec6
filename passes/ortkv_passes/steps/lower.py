"""Lower attention onto `ortkv.CachedAttention`, which never builds the score matrix.

The node reads the cache where it lies, and takes this call's keys and values beside it, so
nothing is copied. A model-local function defines it for runtimes without the kernel.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from ..core import dims, views
from ..core.build import op
from ..core.constants import integers
from ..core.graph import FLOAT, Node, Tensor, Type
from ..core.rewrite import Rewrite

CACHED_ATTENTION = "ortkv::CachedAttention"
SWAP_HEADS_AND_ROWS = (0, 2, 1, 3)


def lower_attention(roots: Sequence[Tensor], cache: Container[Tensor] = ()) -> list[Tensor]:
    def visit(node: Node, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return [_lowered(outputs[0], cache)] if node.op == "attention" else outputs

    return Rewrite().run(roots, visit)


def _lowered(x: Tensor, cache: Container[Tensor]) -> Tensor:
    if x.op == "repeat":  # of equal queries, found only now
        attrs = x.node.attrs
        return views.repeat(
            _lowered(x.source, cache), attrs["axis"], attrs["outer"], attrs["count"]
        )
    q, k, v = x.node.operands[:3]
    bias, new_k, new_v, length = x.node.optional(3), None, None, None
    if _along_tokens(k) and _along_tokens(v) and views.concat_mark(k) == views.concat_mark(v):
        keys, values = k.node.operands, v.node.operands
        ranks = [
            min(_rank(key, cache), _rank(value, cache))
            for key, value in zip(keys, values, strict=True)
        ]
        if max(ranks):
            main = ranks.index(max(ranks))
            if main and bias is not None and bias.shape[3] != 1:
                blocks = [views.slice_(bias, w.on(3)) for w in views.concat_mark(k).windows()]
                bias = views.concat([blocks.pop(main), *blocks], 3)
            k, v = keys.pop(main), values.pop(main)
            new_k, new_v = views.concat(keys, 2), views.concat(values, 2)
    if _rank(k, cache) == _rank(v, cache) == 2 and k.shape[2] == v.shape[2]:
        k, v, length = k.source, v.source, integers(x.graph, k.shape[2])
    operands = [views.transpose(q, SWAP_HEADS_AND_ROWS), k, v, bias, new_k, new_v, length]
    return views.transpose(cached_attention(operands, x.node.attrs["scale"]), SWAP_HEADS_AND_ROWS)


def cached_attention(operands: Sequence[Tensor | None], scale: float) -> Tensor:
    q, _, v = (tensor for tensor in operands[:3] if tensor is not None)
    return op(
        CACHED_ATTENTION, *operands, scale=scale, _types=(Type(FLOAT, (*q.shape[:3], v.shape[3])),)
    )


def _along_tokens(x: Tensor) -> bool:
    return x.op == "concat" and (x.node.attrs["axis"], x.node.attrs["outer"]) == (2, 1)


def _rank(x: Tensor, cache: Container[Tensor]) -> int:
    """2 for the rows in use of a growing buffer, 1 for a fixed cache tensor, else 0."""
    if x.op == "slice" and x.source in cache and x.node.attrs["window"][:2] == (2, 1):
        spare = dims.as_atom(x.source.shape[2])
        own = spare is not None and spare.text.startswith(f"#{x.source.node.id}.")
        return 2 if own and x.node.attrs["window"].start == 0 else 0
    return int(x in cache)
