"""Eviction policies. To add one, write its `scores` and list it in BUILT_IN."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from ortkv._builder import FLOAT, Builder, Value
from ortkv._compression.nearest import farthest_point_gaps
from ortkv._compression.tokens import FAR, Tokens
from ortkv._errors import Error

_GOLDEN_TURN, _TURN = 2584, 4181  # Small, since some runtimes multiply integers in float32.
_OBSERVED_IN_A_SET = 256


class Policy(ABC):
    """Scores the tokens of one attention, in ONNX operators. The highest in each head stay."""

    needs_queries: ClassVar[bool] = False
    observed: int = 32
    """With `needs_queries`, how many of a step's last queries it must see."""

    @abstractmethod
    def scores(self, op: Builder, tokens: Tokens) -> Value:
        """float32 [B, H, n]. A tie goes to the earlier token."""


@dataclass(frozen=True)
class Uniform(Policy):
    """Tokens spread evenly by the golden ratio, which no regular mesh order aliases with."""

    def scores(self, op: Builder, tokens: Tokens) -> Value:
        return -op.Cast(op.Mod(op.Mod(tokens.rank, _TURN) * _GOLDEN_TURN, _TURN), to=FLOAT)


@dataclass(frozen=True)
class Farthest(Policy):
    """Keys far from each other, so that every evicted key has a kept one nearby."""

    def scores(self, op: Builder, tokens: Tokens) -> Value:
        return farthest_point_gaps(op, tokens)


@dataclass(frozen=True)
class StreamingLLM(Policy):
    """The first `sink` tokens and the latest (Xiao et al., 2023)."""

    sink: int = 4

    def __post_init__(self) -> None:
        check_count("sink", self.sink)

    def scores(self, op: Builder, tokens: Tokens) -> Value:
        return op.Where(tokens.rank < self.sink, FAR, -op.Cast(tokens.age, to=FLOAT))


@dataclass(frozen=True)
class KeyNorm(Policy):
    """The shortest keys (Devoto et al., 2024)."""

    def scores(self, op: Builder, tokens: Tokens) -> Value:
        return -op.ReduceL2(tokens.keys, [3], keepdims=0)


@dataclass(frozen=True)
class KeyDiff(Policy):
    """The keys that point furthest from the keys' mean direction (Park et al., 2025)."""

    def scores(self, op: Builder, tokens: Tokens) -> Value:
        unit = tokens.keys / op.Max(op.ReduceL2(tokens.keys, [3]), 1 / FAR)
        return -op.ReduceSum(unit * op.ReduceSum(unit, [2]), [3], keepdims=0)


@dataclass(frozen=True)
class SnapKV(Policy):
    """The keys that sample queries attend to most (Li et al., 2024).

    In a sequence, the last `observed` queries vote, votes are averaged over `pool` neighbours, and
    the `recent` latest tokens stay.
    """

    observed: int = 32
    pool: int = 7
    recent: int = 32
    needs_queries: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_count("observed", self.observed, 1)
        check_count("pool", self.pool, 1)
        check_count("recent", self.recent)

    def scores(self, op: Builder, tokens: Tokens) -> Value:
        assert tokens.queries is not None
        votes = op.ReduceMean(self._attention(op, tokens, tokens.queries), [2], keepdims=0)
        if not tokens.ordered:
            return votes
        pads = [self.pool // 2, (self.pool - 1) // 2]
        votes = op.AveragePool(votes, kernel_shape=[self.pool], pads=pads, count_include_pad=1)
        latest_first = op.Cast(self.recent - tokens.age, to=FLOAT) + 1.0
        return op.Where(tokens.age < self.recent, latest_first, votes)

    def _attention(self, op: Builder, tokens: Tokens, queries: Value) -> Value:
        """[B, H, group * rows, n]"""
        most = self.observed if tokens.ordered else _OBSERVED_IN_A_SET
        queries = op.Slice(queries, [-most], op.length(queries, 1), [1])
        keys = op.Transpose(tokens.keys, perm=[0, 1, 3, 2])
        scores = tokens.by_key_head(queries * tokens.scale) @ keys
        if tokens.cap:
            scores = op.Tanh(scores * (1 / tokens.cap)) * tokens.cap
        if tokens.ordered and tokens.bias is not None:
            rows, by_key_head = op.length(queries, 1), op.Shape(scores)
            own = op.Unsqueeze(
                op.count_to(rows) + op.on_device(op.length(tokens.bias, 3) - rows), [1]
            )
            scores = op.Reshape(scores, op.shape(op.length(keys, 0), -1, rows, tokens.n))
            scores = scores + op.Max(op.Slice(tokens.bias, [0], tokens.n, [3]), -FAR)
            scores = op.Reshape(op.Where(op.count_to(tokens.n) > own, -FAR, scores), by_key_head)
        return op.Softmax(op.Where(op.Unsqueeze(tokens.valid, [2]), scores, -FAR), axis=3)


BUILT_IN: dict[str, type[Policy]] = {
    "uniform": Uniform,
    "farthest": Farthest,
    "streaming": StreamingLLM,
    "knorm": KeyNorm,
    "keydiff": KeyDiff,
    "snapkv": SnapKV,
}


def check_count(name: str, value: object, least: int = 0) -> None:
    if type(value) is not int or value < least:
        raise Error(f"`{name}` must be an int from {least} up, not {value!r}.")
