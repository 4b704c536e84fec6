"""Refits a small cache, so that its attention gives sample queries what the full one's does."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ortkv._compression import products
from ortkv._compression.graph import grows, is_sequence, stored_type
from ortkv._compression.regression import Regression, Small
from ortkv._compression.runner import Runner
from ortkv._compression.sample import Examples, Sample, divide, is_divisible
from ortkv._compression.settings import Compression
from ortkv._compression.tokens import FAR
from ortkv._loss import relative_error
from ortkv._runtime.chunks import Chunked
from ortkv._runtime.ort.arrays import dtype_of, shape_of, to_host
from ortkv._runtime.plan import Plan
from ortkv._runtime.state.store import State
from ortkv_format.manifest import Attention, Manifest
from ortkv_format.pairs import group_rows

_FEWEST_ROWS, _USUAL_ROWS, _ROWS_A_KEY = 64, 4096, 8
_STEPS, _MOST_KEYS_TO_MOVE = 16, 256  # A step's cost grows with the cube of the keys.
_ALL_ROWS = 1 << 62
Tensors = dict[str, Any]


def can_fit(manifest: Manifest, pair: Attention) -> bool:
    """Its keys are a fixed set, and any mask is the same for every query."""
    masks_by_key = pair.positions is None or pair.key_bias is not None
    return not grows(pair) and not is_sequence(manifest, pair) and masks_by_key


def rows_to_fit(count: int) -> int:
    """The most rows of each group that a fit of `count` keys reads."""
    return max(_USUAL_ROWS, _ROWS_A_KEY * count)


class Fitter:
    def __init__(self, manifest: Manifest, plan: Plan, runner: Runner) -> None:
        self._manifest, self._plan, self._runner = manifest, plan, runner
        parts = (part for output in manifest.outputs for part in output.parts)
        self._outputs = tuple(dict.fromkeys(p.name for p in parts if p.graph == "query"))

    def fit(
        self,
        setting: Compression,
        counts: dict[Attention, int],
        sample: Sample,
        full: State,
        smaller: Tensors,
        stored: Callable[[Tensors], State],
    ) -> tuple[State, dict[str, Any] | None]:
        """The fitted state with its measurements, or else that of `smaller` with None.

        `smaller` has `counts` keys, chosen from `full`. `stored` makes a state of such tensors.
        """
        plain, manifest = stored(smaller), self._manifest
        counts = {
            pair: count
            for pair, count in counts.items()
            if can_fit(manifest, pair)
            and shape_of(sample.seen[pair.queries or ""])[1] >= _FEWEST_ROWS
        }
        if not counts or not setting.fits:
            return plain, None
        arrays = self._plan.inputs.accept(sample.feeds)[0]
        rows, judged = divide(manifest, arrays, rows_to_fit(max(counts.values())))
        whole, fitted, attentions = full.tensors(), dict(smaller), 0
        if unseen := [pair for pair in counts if pair not in sample.examples]:
            for pair, queries in self._queries(plain, rows, unseen).items():
                sample.examples[pair] = self._examples(pair, queries, whole)
        for pair, count in counts.items():
            if len(examples := sample.examples[pair]) >= max(_FEWEST_ROWS, count):
                fitted |= self._fitted(setting, pair, examples, whole | smaller)
                attentions += 1
        if not attentions:
            return plain, None
        state = stored(fitted)
        sample.expected = sample.expected or self._peek(full, judged, self._outputs)
        error, before = (self._error(x, judged, sample.expected) for x in (state, plain))
        if not error < before < np.inf:
            return plain, None
        return state, {"attentions": attentions, "error": error, "error_before": before}

    def _queries(
        self, state: State, arrays: Tensors, pairs: list[Attention]
    ) -> dict[Attention, np.ndarray]:
        """The small cache makes nearly the queries that the full one would, at far less cost."""
        inputs, pieces = self._manifest.inputs, [arrays]
        if is_divisible(self._manifest) and (size := self._plan.default_chunk):
            most = max([1, *group_rows(inputs, arrays).values()])
            chunked = Chunked(inputs, arrays, range(0, most, size))
            pieces = [chunked.feeds(start) for start in chunked.starts]
        names = {pair: pair.queries or "" for pair in pairs}
        seen = [self._peek(state, piece, tuple(names.values())) for piece in pieces]
        return {p: np.concatenate([piece[n] for piece in seen], 1) for p, n in names.items()}

    def _examples(self, pair: Attention, queries: np.ndarray, whole: Tensors) -> Examples:
        """In random order, with the scale in the queries, and without rows that are not finite."""
        keys, values = (self._runner.as_float32(whole[n]) for n in (pair.keys, pair.values))
        order = np.random.default_rng(0).permutation(queries.shape[1])
        order = order[np.isfinite(queries).all((0, 2, 3))[order]]
        scaled = queries[:, order].astype(np.float32, copy=False) * np.float32(pair.scale)
        by_reader = _by_reader(scaled.transpose(0, 2, 1, 3), shape_of(keys))
        callers = queries.shape[0], queries.shape[2]
        if len(order) < _FEWEST_ROWS:
            return Examples(by_reader[:, :, :, :0], by_reader[:, :, :, :0], callers)
        log_counts = to_host(whole[pair.log_counts or ""])
        bias = _bias(pair, whole, callers) + log_counts[:, :, None]
        product = products.attend_natively if self._runner.has_kernels else products.attend
        cache = {"keys": keys, "values": values, "bias": bias}
        tiles = self._runner.in_tiles(product, {"queries": by_reader}, cache)
        return Examples(by_reader, np.concatenate([tile["results"] for tile in tiles], 3), callers)

    def _fitted(
        self, setting: Compression, pair: Attention, examples: Examples, tensors: Tensors
    ) -> Tensors:
        names = pair.keys, pair.values, pair.log_counts or ""
        start = Small(*(to_host(tensors[name]).astype(np.float32) for name in names))
        steps = setting.fit_steps
        if steps is None:
            steps = _STEPS * (start.keys.shape[2] <= _MOST_KEYS_TO_MOVE)
        if pair.ordered:  # A query's own key shares the softmax, so the cache's weight must stay.
            steps = 0
        declared = dtype_of(tensors[pair.keys])
        dtype = stored_type(self._manifest, setting) or declared

        def rounded(x: np.ndarray) -> np.ndarray:
            return x.astype(dtype, copy=False).astype(np.float32, copy=False)

        bias = _bias(pair, tensors, examples.callers)
        with np.errstate(all="ignore"):  # A fit that overflows loses to `start`.
            keys, values, counts = Regression(self._runner, bias, rounded).fit(
                start, examples, steps
            )
        return dict(
            zip(names, (keys.astype(declared), values.astype(declared), counts), strict=True)
        )

    def _error(self, state: State, arrays: Tensors, expected: Tensors) -> float:
        actual = self._peek(state, arrays, self._outputs)
        return max((relative_error(actual[name], x) for name, x in expected.items()), default=0.0)

    def _peek(self, state: State, arrays: Tensors, names: tuple[str, ...]) -> Tensors:
        if is_divisible(self._manifest):  # A group with no rows is given one.
            arrays = Chunked(self._manifest.inputs, arrays, range(0, 1, _ALL_ROWS)).feeds(0)
        values = self._plan.steps.peek(state, arrays, names, guarded=True)
        return {name: to_host(values[name]) for name in names}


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
