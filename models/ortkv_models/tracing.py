"""PyTorch's two ONNX exporters behind one signature."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir
import torch
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shape_config

from ortkv_models.probes import free_axes
from ortkv_models.recipe import Axes, Flat


@dataclass(frozen=True)
class Trace:
    model: ir.Model
    outside: list[dict[str, int]] = field(default_factory=list)
    """Lengths just outside the ranges that the tracer assumed. ONNX does not enforce those."""


def dynamo(flat: Flat, axes: Axes | None, outputs: list[str], folder: Path) -> Trace:
    names = list(flat.example)
    shapes = tuple(
        dict.fromkeys(range(tensor.ndim), Dim.AUTO)
        if axes is None
        else dict.fromkeys(axes.get(name, ()), Dim.DYNAMIC)
        for name, tensor in flat.example.items()
    )
    # Without this, an axis whose example length is 1 would always be fixed.
    with shape_config.patch(backed_size_oblivious=True):
        program = torch.export.export(flat, _examples(flat), dynamic_shapes=(shapes,))
    converted = torch.onnx.export(program, input_names=names, output_names=outputs, verbose=False)
    assert converted is not None
    labels = _label_symbols(converted.model, axes or {})
    outside = [
        {labels[str(symbol)]: int(length)}
        for symbol, bounds in program.range_constraints.items()
        for length in (bounds.lower - 1, bounds.upper + 1)
        if str(symbol) in labels and 1 < length < 2**31
    ]
    return Trace(converted.model, outside)


def torchscript(flat: Flat, axes: Axes | None, outputs: list[str], folder: Path) -> Trace:
    # A folder of its own, because over 2 GB this exporter writes one file a weight.
    path = folder / "traced" / "model.onnx"
    path.parent.mkdir()
    flat.training = False  # the exporter sets every submodule to the root's mode when it is done
    torch.onnx.export(
        flat,
        _examples(flat),
        path,
        dynamo=False,
        input_names=list(flat.example),
        output_names=outputs,
        dynamic_axes=free_axes(flat) if axes is None else axes,
    )
    return Trace(ir.load(path))


def program_axes(program: ExportedProgram, names: list[str]) -> Axes:
    """The dynamic axes of a program whose tensor inputs are called `names`."""
    inputs = program.graph_signature.user_inputs
    values = [node.meta["val"] for node in program.graph.nodes if node.name in inputs]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    labels: dict[str, str] = {}
    return {
        name: {
            axis: labels.setdefault(str(length), f"{name}_{axis}")
            for axis, length in enumerate(tensor.shape)
            if not str(length).isdigit()
        }
        for name, tensor in zip(names, tensors, strict=True)
    }


def _examples(flat: Flat) -> tuple[torch.Tensor, ...]:
    # Copies: one tensor given for two arguments would be traced as a single input.
    return tuple(tensor.detach().clone() for tensor in flat.example.values())


def _label_symbols(model: ir.Model, axes: Axes) -> dict[str, str]:
    """Rename the tracer's symbols (`s77`) after their axes, and return the new names."""
    labels: dict[str, str] = {}
    for value in model.graph.inputs:
        for axis, length in enumerate(value.shape or ()):
            if str(length).isidentifier():
                default = re.sub(r"\W", "_", f"{value.name}_{axis}")
                labels.setdefault(str(length), axes.get(str(value.name), {}).get(axis, default))

    def rename(length: int | ir.SymbolicDim) -> int | str | ir.SymbolicDim:
        if isinstance(length, int) or length.value is None:
            return length
        return re.sub(r"\w+", lambda word: labels.get(word[0], word[0]), length.value)

    results = [value for node in model.graph.all_nodes() for value in node.outputs]
    for value in [*model.graph.inputs, *results]:
        if value.shape is not None:
            value.shape = ir.Shape([rename(length) for length in value.shape])
    return labels
