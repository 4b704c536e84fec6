"""Transformers with no cache. Their weights fit float16, so every type has the same answer."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import onnx

from ortkv._builder import Builder, Value

WIDTH, VOCABULARY, POSITIONS = 192, 64, 4096


def _written(dtype: str) -> np.dtype:
    """ONNX Runtime takes no bfloat16 arrays, so that type is a float32 model to be converted."""
    return np.dtype("float32" if dtype == "bfloat16" else dtype)


class _Transformer:
    def __init__(self, dtype: str) -> None:
        self.op, self.dtype, self._random = Builder(), _written(dtype), np.random.default_rng(0)

    def weight(self, rows: int, columns: int, scale: float) -> np.ndarray:
        values = self._random.normal(0, scale, (rows, columns))
        return values.astype(np.float16).astype(self.dtype)

    def linear(self, x: Value, columns: int = WIDTH) -> Value:
        return x @ self.weight(WIDTH, columns, WIDTH**-0.5)

    def heads(self, x: Value, width: int, group: int = 1) -> Value:
        """[B, T, WIDTH] -> [B, heads, T, width], in which each `group` of heads is alike."""
        op, count = self.op, WIDTH // width
        x = op.Reshape(self.linear(x, WIDTH // group), [0, 0, count // group, width])
        x = op.Transpose(x, perm=[0, 2, 1, 3])
        if group == 1:
            return x
        repeated = op.Expand(op.Unsqueeze(x, [2]), [1, 1, group, 1, 1])
        return op.Reshape(repeated, op.shape(0, count, op.length(x, 2), width))

    def layer(self, x: Value, seen: Value, width: int, group: int, visible: Value | None) -> Value:
        """Attention is sharp and outweighs the residual, so that one wrong key shows."""
        op = self.op
        keys = op.Transpose(self.heads(seen, width, group), perm=[0, 1, 3, 2])
        scale = np.array(np.float16(2 * width**-0.5), self.dtype)
        scores = (self.heads(x, width) @ keys) * scale
        if visible is not None:
            scores = op.Where(visible, scores, np.array(-np.inf, self.dtype))
        mixed = op.Softmax(scores, axis=-1) @ self.heads(seen, width, group)
        mixed = op.Reshape(op.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH])
        return op.Tanh(x * np.array(0.5, self.dtype) + self.linear(mixed))

    def model(self, y: Value, **inputs: tuple[str, Sequence[int | str]]) -> onnx.ModelProto:
        code = onnx.helper.np_dtype_to_tensor_dtype
        model = self.op.model({"y": (y, (code(self.dtype), 3))})
        model.graph.input.extend(
            onnx.helper.make_tensor_value_info(name, code(_written(dtype)), shape)
            for name, (dtype, shape) in inputs.items()
        )
        return model


@cache
def field(dtype: str, widths: tuple[int, ...], padded: bool = False) -> onnx.ModelProto:
    """`anchors` and `queries` attend to the anchors, in a layer for each width of head.

    With `padded`, only to those that `valid` marks.
    """
    net = _Transformer(dtype)
    op = net.op
    x, count = op.Concat("anchors", "queries", axis=1), op.Shape("anchors", start=1, end=2)
    visible = op.Unsqueeze("valid", [1, 2]) if padded else None
    for width in widths:
        x = net.layer(x, op.Slice(x, [0], count, [1]), width, 1, visible)
    return net.model(
        op.Slice(x, count, [np.iinfo(np.int64).max], [1]),
        anchors=(dtype, ["B", "A", WIDTH]),
        queries=(dtype, ["B", "Q", WIDTH]),
        **({"valid": ("bool", ["B", "A"])} if padded else {}),
    )


@cache
def decoder(dtype: str, windows: tuple[int | None, ...]) -> onnx.ModelProto:
    """A causal decoder of `ids` with grouped heads, and a layer for each sliding window or None."""
    net = _Transformer(dtype)
    op = net.op
    columns = op.count_to(op.Shape("ids", start=1, end=2))
    rows = op.Unsqueeze(columns, [1])
    x = op.Gather(net.weight(VOCABULARY, WIDTH, 0.7), "ids")
    x = x + op.Gather(net.weight(POSITIONS, WIDTH, 0.7), columns)
    for window in windows:
        visible = op.LessOrEqual(columns, rows)
        if window:
            visible = visible & (columns > rows - window)
        x = net.layer(x, x, 32, 3, visible)
    return net.model(net.linear(x, VOCABULARY), ids=("int64", ["B", "T"]))


def points(dtype: str, batch: int, rows: int, seed: int) -> np.ndarray:
    values = np.random.default_rng(seed).normal(size=(batch, rows, WIDTH))
    return values.astype(np.float16).astype(_written(dtype))


def tokens(batch: int, rows: int) -> np.ndarray:
    return np.random.default_rng(0).integers(VOCABULARY, size=(batch, rows))
