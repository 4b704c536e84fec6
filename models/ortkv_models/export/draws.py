"""Checks a model that draws random values, by giving both sides one fixed sequence instead."""

from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from ortkv_models.export.operators import Restated

_STRIDE, _PERIOD = 37, 101
# The low end and the width of what stands in for each distribution.
_RANGES = {"RandomUniformLike": (0.01, 0.98), "RandomNormalLike": (-1.9, 4.0)}
_FUNCTION = """
<domain: "steady", opset_import: ["": {opset}]>
{op} (x) => (y) {{
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    stride = Constant <value_int = {stride}> ()
    period = Constant <value_int = {period}> ()
    low = Constant <value_float = {low}> ()
    step = Constant <value_float = {step}> ()
    size = Size (x)
    places = Range (zero, size, one)
    spread = Mul (places, stride)
    steps = Mod (spread, period)
    counted = Cast <to = 1> (steps)
    scaled = Mul (counted, step)
    flat = Add (scaled, low)
    shape = Shape (x)
    shaped = Reshape <allowzero = 1> (flat, shape)
    y = CastLike (shaped, x)
}}
"""


def _steady(op: str) -> Any:
    low, width = _RANGES[op]

    def draw(input: Tensor, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
        steps = torch.arange(input.numel()) * _STRIDE % _PERIOD
        return (steps * (width / _PERIOD) + low).reshape(input.shape).to(dtype or input.dtype)

    return draw


STEADY: Restated = {
    "rand_like": _steady("RandomUniformLike"),
    "randn_like": _steady("RandomNormalLike"),
}


def has_draws(model: ir.Model) -> bool:
    return any(node.op_type in _RANGES for node in model.graph.all_nodes())


def steadied(path: Path) -> Path:
    """A copy of the graph, beside it, that draws what `STEADY` does."""
    model = ir.load(path)
    for node in model.graph.all_nodes():
        if node.op_type in _RANGES:
            node.domain = "steady"
            node.attributes.clear()
    numbers = {"opset": model.opset_imports[""], "stride": _STRIDE, "period": _PERIOD}
    for op, (low, width) in _RANGES.items():
        text = _FUNCTION.format(op=op, low=low, step=width / _PERIOD, **numbers)
        function = ir.serde.deserialize_function(onnx.parser.parse_function(text))
        model.functions[function.identifier()] = function
    model.opset_imports["steady"] = 1
    ir.save(model, copy := path.with_name(f"steady-{path.name}"))
    return copy
