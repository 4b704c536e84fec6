"""One attention's keys and values, as policies and merging see them."""

from dataclasses import dataclass
from functools import cached_property

from ortkv._builder import FLOAT, INT64, Builder, Value

FAR = 1e30
_ISOTROPIC_SHARE = 0.1  # Keeps every direction in the metric, whatever the queries were.
_TINY = 1e-30


@dataclass
class Tokens:
    """Tensors of the graph being built. B, H and n are the batch, key heads and tokens."""

    op: Builder
    keys: Value
    """float32 [B, H, n, d], after RoPE, in their original order. Padding is zero."""
    values: Value
    valid: Value
    """bool [B, H, n]: false for padding, which is dropped whatever its score."""
    count: Value
    """int64 [1]: how many will be kept."""
    scale: float
    ordered: bool
    queries: Value | None = None
    """float32 [B, rows, query heads, d], if there are sample queries."""
    bias: Value | None = None
    """In a sequence, the last query's mask and bias: [B, heads, 1, n or more], or broadcasting."""
    cap: float | None = None
    """A soft cap: each scaled score `s` becomes `cap * tanh(s / cap)`, before the bias."""

    @cached_property
    def batch_and_heads(self) -> Value:
        return self.op.Shape(self.keys, end=2)

    @cached_property
    def n(self) -> Value:
        return self.op.length(self.keys, 2)

    @cached_property
    def age(self) -> Value:
        """int64 [B, H, n]: the number of valid tokens after each."""
        return self.op.CumSum(self.op.Cast(self.valid, to=INT64), 2, exclusive=1, reverse=1)

    @cached_property
    def rank(self) -> Value:
        """int64 [B, H, n]: the number of valid tokens before each."""
        return self.op.CumSum(self.op.Cast(self.valid, to=INT64), 2, exclusive=1)

    def by_key_head(self, queries: Value) -> Value:
        """[B, H, group * rows, d]: the queries of all the heads that share each key head."""
        op = self.op
        shape = op.shape(self.batch_and_heads, -1, op.length(self.keys, 3))
        return op.Reshape(op.Transpose(queries, perm=[0, 2, 1, 3]), shape)

    @cached_property
    def centred(self) -> Value:
        """The keys about their mean and within [-1, 1], so that distances keep their precision."""
        op = self.op
        counted = op.Unsqueeze(op.Cast(self.valid, to=FLOAT), [2])
        mean = counted @ self.keys / op.ReduceSum(counted, [3])
        return _bounded(op, self.keys - mean)

    @cached_property
    def metric(self) -> Value:
        """[B, H, d, d]. Keys are near if queries score them alike: the queries' second moment.

        Without sample queries the keys stand in for them, since training grows both together.
        """
        op = self.op
        rows = _bounded(op, self.keys if self.queries is None else self.by_key_head(self.queries))
        moment = op.Transpose(rows, perm=[0, 1, 3, 2]) @ rows
        axis = op.count_to(width := op.length(self.keys, 3))
        identity = op.Cast(op.Equal(axis, op.Unsqueeze(axis, [1])), to=FLOAT)
        trace = op.Max(op.ReduceSum(moment * identity, [2, 3]), _TINY)
        return moment / trace + identity * (
            _ISOTROPIC_SHARE / op.Cast(op.on_device(width), to=FLOAT)
        )


def _bounded(op: Builder, x: Value) -> Value:
    return x / op.Max(op.ReduceMax(x, [2, 3]), -op.ReduceMin(x, [2, 3]), _TINY)
