"""Refits a small cache, so that its attention gives sample queries what the full one's does."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ortkv._compression import products
from ortkv._compression.graph import CACHED, grows, is_sequence, stored_type
from ortkv._compression.regression import Regression, Small
from ortkv._compression.runner import Runner
from ortkv._compression.sample import Examples, Sample, divide, is_divisible
from ortkv._compression.settings import Compression
from ortkv._compression.sizes import by_error
from ortkv._compression.tokens import FAR
from ortkv._loss import relative_error
from ortkv._runtime.chunks import Chunked
from ortkv._runtime.ort.arrays import shape_of, to_host
from ortkv._runtime.plan import Plan
from ortkv._runtime.state.store import State
from ortkv_format.manifest import Attention, Manifest
from ortkv_format.pairs import group_rows

_FEWEST_ROWS, _USUAL_ROWS, _ROWS_A_KEY = 64, 4096, 8
_ROWS_TO_SIZE, _ALL_ROWS = 128, 1 << 62
_MOST_STEPS, _SQUARED_KEYS_FOR_STEPS = 16, 1 << 20  # A step costs the cube of the keys.
Tensors = dict[str, Any]
Counts = dict[Attention, int]


class Shrunk(NamedTuple):
    """Chosen or merged keys: how many each attention has, their tensors, and repair's receipts."""

    counts: Counts
    tensors: Tensors
    receipts: Counter[str]


def can_fit(manifest: Manifest, pair: Attention) -> bool:
    """Its keys are a fixed set, any mask is the same for every query, and it has no soft cap."""
    masks_by_key = pair.positions is None or pair.key_bias is not None
    return not grows(pair) and not is_sequence(manifest, pair) and masks_by_key and not pair.cap


def rows_to_fit(count: int) -> int:
    """The most rows of each group that a fit of `count` keys reads."""
    return max(_USUAL_ROWS, _ROWS_A_KEY * count)


@dataclass
class Fitter:
    """One compression's fit."""

    plan: Plan
    runner: Runner
    setting: Compression
    sample: Sample
    full: State
    """The cache to imitate, as the compressed graph reads it."""
    shrink: Callable[[Counts], Shrunk]
    stored: Callable[[Tensors], State]
    """The finished state that has these tensors in place of the full ones."""

    def __post_init__(self) -> None:
        self._manifest, self._whole = self.full.store.manifest, self.full.tensors()
        parts = (part for output in self._manifest.outputs for part in output.parts)
        self._outputs = tuple(dict.fromkeys(p.name for p in parts if p.graph == "query"))

    def fit(self, plain: Shrunk) -> tuple[Shrunk, dict[str, Any] | None]:
        """The best fit and its measurements, or `plain` and None where no fit is better."""
        seen = self.sample.seen
        counts = {
            pair: count
            for pair, count in plain.counts.items()
            if can_fit(self._manifest, pair)
            and shape_of(seen[pair.queries or ""])[1] >= _FEWEST_ROWS
        }
        if not counts:
            return plain, None
        arrays = self.plan.inputs.accept(self.sample.feeds)[0]
        rows, judged = divide(self._manifest, arrays, rows_to_fit(max(counts.values())))
        self._gather_examples(plain, rows, counts)
        pairs = [p for p, n in counts.items() if len(self.sample.examples.get(p, ())) >= n]
        if not pairs:
            return plain, None
        if self._sizes_apart(pairs):
            even = self._fitted(plain, pairs, steps=0)
            resized = self.shrink(plain.counts | self._sizes(even, pairs, rows))
            fits = [even, self._fitted(resized, pairs, self.setting.fit_steps)]
        else:
            fits = [self._fitted(plain, pairs, self.setting.fit_steps)]
        expected = self.sample.expected or self._peek(self.full, judged, self._outputs)
        self.sample.expected = expected
        before, *errors = (
            self._error(self.stored(x.tensors), judged, expected) for x in (plain, *fits)
        )
        if not (error := min(errors)) < before < np.inf:
            return plain, None
        measured = {"attentions": len(pairs), "error": error, "error_before": before}
        return fits[errors.index(error)], measured

    def _gather_examples(self, small: Shrunk, arrays: Tensors, counts: Counts) -> None:
        """The small cache makes nearly the queries that the full one would, at far less cost."""
        names = {pair: pair.queries or "" for pair in counts if pair not in self.sample.examples}
        if not names:
            return
        inputs, pieces, state = self._manifest.inputs, [arrays], self._with(small.tensors)
        if is_divisible(self._manifest) and (size := self.plan.default_chunk):
            most = max([1, *group_rows(inputs, arrays).values()])
            chunked = Chunked(inputs, arrays, range(0, most, size))
            pieces = [chunked.feeds(start) for start in chunked.starts]
        seen = [self._peek(state, piece, tuple(names.values())) for piece in pieces]
        for pair, name in names.items():
            queries = np.concatenate([piece[name] for piece in seen], 1)
            if queries.shape[1] >= counts[pair]:
                self.sample.examples[pair] = self._examples(pair, queries)

    def _examples(self, pair: Attention, queries: np.ndarray) -> Examples:
        """In random order, with the scale in the queries, and without rows that are not finite."""
        whole, runner = self._whole, self.runner
        order = np.random.default_rng(0).permutation(queries.shape[1])
        order = order[np.isfinite(queries).all((0, 2, 3))[order]]
        scaled = queries[:, order].astype(np.float32, copy=False) * np.float32(pair.scale)
        by_reader = _by_reader(scaled.transpose(0, 2, 1, 3), shape_of(whole[pair.keys]))
        callers = queries.shape[0], queries.shape[2]
        if len(order) < _FEWEST_ROWS:
            return Examples(by_reader, by_reader, callers)[:0]
        cache = {
            "keys": runner.as_float32(whole[pair.keys]),
            "values": runner.as_float32(whole[pair.values]),
            "bias": _bias(pair, whole, callers) + to_host(whole[pair.log_counts or ""])[:, :, None],
        }
        product = products.attend_natively if runner.has_kernels else products.attend
        tiles = runner.in_tiles(product, {"queries": by_reader}, cache)
        return Examples(by_reader, np.concatenate([tile["results"] for tile in tiles], 3), callers)

    def _fitted(self, small: Shrunk, pairs: list[Attention], steps: int | None) -> Shrunk:
        tensors = dict(small.tensors)
        for pair in pairs:
            names = pair.keys, pair.values, pair.log_counts or ""
            given = [to_host(tensors[name]) for name in names]
            examples = self.sample.examples[pair]
            bias = _bias(pair, self._whole | tensors, examples.callers)
            regression = Regression(self.runner, bias, partial(self._rounded, dtype=given[0].dtype))
            start = Small(*(x.astype(np.float32) for x in given))
            with np.errstate(all="ignore"):  # A fit that overflows loses to `start`.
                fit = regression.fit(start, examples, _steps(pair, small.counts[pair], steps))
            tensors |= {n: x.astype(y.dtype) for n, x, y in zip(names, fit, given, strict=True)}
        return small._replace(tensors=tensors)

    def _rounded(self, x: np.ndarray, dtype: np.dtype) -> np.ndarray:
        if self.setting.int8:
            return to_host(self.runner.widen(self.runner.narrow(x, "A fit", "int8")))
        narrow = x.astype(stored_type(self._manifest, self.setting) or dtype, copy=False)
        return narrow.astype(np.float32, copy=False)

    def _sizes_apart(self, pairs: list[Attention]) -> bool:
        wanted = self.setting.keep is not None and self.setting.fit_steps != 0
        return wanted and len(pairs) > 1 and is_divisible(self._manifest)

    def _sizes(self, even: Shrunk, pairs: list[Attention], arrays: Tensors) -> Counts:
        """An attention's error is how far the outputs move when it alone is made whole again."""
        few, whole = self._first_rows(arrays, _ROWS_TO_SIZE), self._whole
        outputs = self._peek(self._with(even.tensors), few, self._outputs)
        errors, widths, most = [], [], []
        for pair in pairs:
            own = {getattr(pair, role) for role in CACHED}
            others = {name: x for name, x in even.tensors.items() if name not in own}
            errors.append(self._error(self._with(others), few, outputs))
            batch, heads, length, width = shape_of(whole[pair.keys])
            widths.append(batch * heads * (width + shape_of(whole[pair.values])[3]))
            rows = len(self.sample.examples[pair])
            most.append(min(length - 1, self.setting.budget or length, rows // 2))
        counts = by_error([even.counts[pair] for pair in pairs], errors, widths, most)
        return dict(zip(pairs, counts, strict=True))

    def _with(self, tensors: Tensors) -> State:
        return self.full.recoded(self.full.store.encodings, tensors)

    def _error(self, state: State, arrays: Tensors, expected: Tensors) -> float:
        actual = self._peek(state, arrays, self._outputs)
        return max((relative_error(actual[name], x) for name, x in expected.items()), default=0.0)

    def _peek(self, state: State, arrays: Tensors, names: tuple[str, ...]) -> Tensors:
        if is_divisible(self._manifest):
            arrays = self._first_rows(arrays, _ALL_ROWS)
        values = self.plan.steps.peek(state, arrays, names, guarded=True)
        return {name: to_host(values[name]) for name in names}

    def _first_rows(self, arrays: Tensors, count: int) -> Tensors:
        """A group that has no rows is given one."""
        return Chunked(self._manifest.inputs, arrays, range(0, 1, count)).feeds(0)


def _steps(pair: Attention, count: int, asked: int | None) -> int:
    if pair.ordered:  # A query's own key shares the softmax, so the cache's weight must stay.
        return 0
    return min(_MOST_STEPS, _SQUARED_KEYS_FOR_STEPS // count**2) if asked is None else asked


def _by_reader(x: np.ndarray, keys: tuple[int, ...]) -> np.ndarray:
    """[query batch, query heads, ...] as [B, H, readers, ...], for keys of this shape."""
    (batch, heads), rest = keys[:2], x.shape[2:]
    sharing, group = x.shape[0] // batch, x.shape[1] // heads
    split = x.reshape(batch, sharing, heads, group, *rest).swapaxes(1, 2)
    return np.ascontiguousarray(split.reshape(batch, heads, sharing * group, *rest))


def _bias(pair: Attention, tensors: Tensors, callers: tuple[int, int]) -> np.ndarray:
    """[B, H, readers, n]: the mask of the keys that `tensors` hold."""
    shape = shape_of(tensors[pair.keys])
    if pair.key_bias is None:
        return _by_reader(np.zeros((*callers, shape[2]), np.float32), shape)
    table = np.maximum(to_host(tensors[pair.key_bias])[:, :, 0].astype(np.float32), -FAR)
    table = _by_reader(np.broadcast_to(table, (*callers, table.shape[2])), shape)
    columns = np.minimum(to_host(tensors[pair.positions or ""]), table.shape[3] - 1)
    return np.take_along_axis(table, columns[:, :, None], 3)
