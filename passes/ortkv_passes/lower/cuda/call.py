"""One attention, as the lowerings to fused kernels see it."""

from dataclasses import dataclass

from ...ir import views
from ...ir.build import cast, op, reduce
from ...ir.constants import scalar
from ...ir.dims import Dim
from ...ir.graph import FLOAT, HALVES, Tensor
from ...ir.marks import with_length
from ...ops.attention.neutral import Blind
from ..mask_values import MaskValues
from .kernels import Scoring
from .opset import has_standard_attention


@dataclass(frozen=True)
class Call:
    """Operands are `[batch, heads, rows, columns]`. The bias is always float32."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    shown: Tensor | None
    scoring: Scoring
    blind: Blind
    in_step: bool
    values: MaskValues
    conditions: list[Tensor]  # gains what must be all true for the kernels to be exact

    @property
    def takes_causal_flag(self) -> bool:
        """Only flash attention reads grouped heads in place, and folding moves the diagonal."""
        q, k, v = self.q, self.k, self.v
        is_flash = q.dtype in HALVES and k.shape[3] == v.shape[3]
        in_place = q.shape[0] == k.shape[0] and (is_flash or q.shape[1] == k.shape[1])
        return in_place and has_standard_attention(q.graph)

    def checked(self, result: Tensor, hidden_scores: bool = False) -> Tensor:
        """The kernels spread a NaN score, also one that the original would replace or clear."""
        if hidden_scores or self.blind is Blind.CLEARED:
            mean = cast(reduce("ReduceMean", result, range(result.rank), keepdims=0), FLOAT)
            self.conditions.append(op("Equal", mean, mean))
        return result


def row_maximum(x: Tensor) -> Tensor:
    return reduce("ReduceMax", x, [3], keepdims=1)


def above(x: Tensor, limit: float) -> Tensor:
    return op("Greater", x, scalar(x.graph, limit, FLOAT))


def extended(x: Tensor, axis: int, count: Dim, value: float) -> Tensor:
    return views.concat(
        [x, views.full(x.graph, value, x.dtype, with_length(x.shape, axis, count))], axis
    )
