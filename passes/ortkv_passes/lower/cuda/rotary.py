"""Rotary embeddings as ONNX's RotaryEmbedding, which is one launch."""

import numpy as np

from ...ir import dims, views
from ...ir.build import op, remake
from ...ir.graph import Tensor
from ...ir.marks import with_length
from ...ops.rotary import ROTARY, as_rotary
from ...program import Program

_FIRST_OPSET, _MAX_DEPTH = 23, 12


def use_rotary_embedding(program: Program) -> Program:
    """x * cos + concat(-x2, x1) * sin  ->  RotaryEmbedding(x, half of cos, half of sin)"""
    if program.graph.opset < _FIRST_OPSET:
        return program
    return program.replacing(as_rotary).replacing(_standard)


def _standard(result: Tensor) -> Tensor | None:
    """The operator wants one angle for each pair of entries, and the same for every head."""
    if result.op != ROTARY:
        return None
    (x, *tables), interleaved = result.node.operands, result.node.attrs["interleaved"]
    halves = [half for table in tables if (half := _half(table, interleaved))]
    heads = next((a for a in (2, 1) if tables[0].shape[a] == 1 and isinstance(x.shape[a], int)), 0)
    if len(halves) < 2 or not heads:
        return None
    batch, rows, width = x.shape[0], x.shape[3 - heads], x.shape[3]
    for index, half in enumerate(halves):
        half = views.reshape(half, (half.shape[0], *half.shape[3 - heads :: heads]))
        halves[index] = views.broadcast(half, (batch, rows, dims.exact(width, 2)))
    attrs = {"interleaved": interleaved}
    if heads == 2:
        attrs["num_heads"] = x.shape[2]
        x = views.reshape(x, (batch, rows, x.shape[2] * width))
    return views.reshape(op("RotaryEmbedding", x, *halves, **attrs), result.shape)


def _half(x: Tensor, interleaved: int, depth: int = 0) -> Tensor | None:
    """One entry of each pair along the last axis, if the two are provably equal."""
    if not x.known_shape or x.shape[-1] == 1:
        return x
    if not isinstance(width := x.shape[-1], int) or width % 2 or depth > _MAX_DEPTH:
        return None
    node, last, shape = x.node, x.rank - 1, with_length(x.shape, x.rank - 1, width // 2)
    if x.value is not None:
        value = x.value
        first, second = (
            (value[..., ::2], value[..., 1::2]) if interleaved else np.split(value, 2, -1)
        )
        return views.constant(x.graph, first.copy()) if np.array_equal(first, second) else None
    if x.op == "concat" and views.concat_mark(x)[:2] == (last, 1):
        return x.source if node.inputs == (x.source, x.source) and not interleaved else None
    if x.op == "repeat" and node.attrs["axis"] == last:
        periods = width // 2 if interleaved else 1
        return x.source if (node.attrs["outer"], node.attrs["count"]) == (periods, 2) else None
    if x.op == "reshape" and interleaved and x.source.known_shape and x.source.shape[-1] == 2:
        inner = _half(x.source, 0, depth + 1)
        return inner and views.reshape(inner, shape)
    data = _along_last_axis(x)
    halves = [half for operand in data if (half := _half(operand, interleaved, depth + 1))]
    if not data or len(halves) < len(data):
        return None
    if x.op == "reshape":
        return views.reshape(halves[0], shape)
    return remake(node, [*halves, *node.inputs[len(halves) :]])[0]


def _along_last_axis(x: Tensor) -> list[Tensor]:
    """The operands whose last axis is that of x, if the node does the same all along it."""
    node, last = x.node, x.rank - 1
    if node.axes and node.axes.mutual:
        return node.operands
    if not node.operands or (x.source.known_shape or ())[-1:] != x.shape[-1:]:
        return []
    match x.op:
        case "transpose":
            keeps = node.attrs["perm"][last] == last
        case "slice":
            keeps = node.attrs["window"].axis != last
        case "Gather":
            keeps = node.attrs.get("axis", 0) % x.source.rank != x.source.rank - 1
        case _:
            keeps = x.op in ("reshape", "repeat")
    return [x.source] if keeps else []
