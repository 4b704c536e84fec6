"""PyTorch's two ONNX exporters, and what tracing assumed about lengths."""

import contextlib
import re
from pathlib import Path
from typing import Any

import onnx_ir as ir
import sympy
import torch
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shape_config

from ortkv_models.export.recipe import Axes, Flat, axis_label
from ortkv_models.export.variations import free_axes

_TRIAL_LENGTHS = {*range(2, 10), *(2**power for power in range(4, 25))}


class Tracer:
    """Traces one model. What the dynamo exporter learns also helps to check its fallback."""

    def __init__(self, flat: Flat, axes: Axes | None, outputs: list[str]) -> None:
        self.flat, self.axes, self.outputs = flat, axes, outputs
        self.boundaries: list[dict[str, int]] = []
        """Lengths that break what tracing assumed. An ONNX graph does not enforce that."""

    def dynamo(self) -> ir.Model:
        axes, names = self.axes, list(self.flat.example)
        shapes = tuple(
            dict.fromkeys(range(tensor.ndim), Dim.AUTO)
            if axes is None
            else dict.fromkeys(axes.get(name, ()), Dim.DYNAMIC)
            for name, tensor in self.flat.example.items()
        )
        # Without this, an axis whose example length is 1 would always be fixed.
        with shape_config.patch(backed_size_oblivious=True):
            program = torch.export.export(self.flat, self._examples(), dynamic_shapes=(shapes,))
        lengths = _symbolic_lengths(program, names)
        labels: dict[str, str] = {}
        for (name, axis), length in lengths.items():
            if str(length).isidentifier():
                given = (axes or {}).get(name, {})
                labels.setdefault(str(length), given.get(axis, axis_label(name, axis)))
        self.boundaries = _boundaries(list(lengths.values()), labels)
        converted = torch.onnx.export(
            program, input_names=names, output_names=self.outputs, verbose=False, optimize=False
        )
        assert converted is not None
        _tidy(converted.model)
        _rename_symbols(converted.model, labels)
        # Slicing a stored table can turn a length that two inputs share into `Min(1024, length)`.
        for value in converted.model.graph.inputs:
            for axis, label in (axes or {}).get(str(value.name), {}).items():
                if value.shape is not None and label in labels.values():
                    value.shape = ir.Shape(
                        [
                            label if i == axis and not str(n).isidentifier() else n
                            for i, n in enumerate(value.shape)
                        ]
                    )
        return converted.model

    def torchscript(self, folder: Path) -> ir.Model:
        # A folder of its own, because over 2 GB this exporter writes one file a weight.
        path = folder / "traced" / "model.onnx"
        path.parent.mkdir()
        self.flat.training = False  # the exporter ends by setting every submodule to this mode
        torch.onnx.export(
            self.flat,
            self._examples(),
            path,
            dynamo=False,
            input_names=list(self.flat.example),
            output_names=self.outputs,
            dynamic_axes=free_axes(self.flat) if self.axes is None else self.axes,
        )
        return ir.load(path)

    def _examples(self) -> tuple[torch.Tensor, ...]:
        # Copies: one tensor given for two arguments would be traced as a single input.
        return tuple(tensor.detach().clone() for tensor in self.flat.example.values())


def _tidy(model: ir.Model) -> None:
    """In place of the exporter's optimiser, whose pattern rules take quadratic time."""
    passes.InlinePass()(model)
    fold_constants(model, onnx_shape_inference=True)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)


def program_axes(program: ExportedProgram, names: list[str]) -> Axes:
    """The dynamic axes of a program whose tensor inputs are called `names`."""
    labels: dict[str, str] = {}
    axes: Axes = {name: {} for name in names}
    for (name, axis), length in _symbolic_lengths(program, names).items():
        axes[name][axis] = labels.setdefault(str(length), axis_label(name, axis))
    return axes


def _symbolic_lengths(
    program: ExportedProgram, names: list[str]
) -> dict[tuple[str, int], torch.SymInt]:
    inputs = program.graph_signature.user_inputs
    values = [node.meta["val"] for node in program.graph.nodes if node.name in inputs]
    tensors: list[Any] = [value for value in values if isinstance(value, torch.Tensor)]
    return {
        (name, axis): length
        for name, tensor in zip(names, tensors, strict=True)
        for axis, length in enumerate(tensor.shape)
        if not str(length).isdigit()
    }


def _boundaries(lengths: list[torch.SymInt], labels: dict[str, str]) -> list[dict[str, int]]:
    """For each condition on lengths that tracing relied on, a small length that breaks it."""
    if not lengths:
        return []
    environment = lengths[0].node.shape_env
    example = {n.node.expr: sympy.Integer(n.node.hint) for n in lengths if str(n) in labels}
    found = set()
    for condition in {environment.replace(guard.expr) for guard in environment.guards}:
        near = {abs(int(n)) + step for n in condition.atoms(sympy.Integer) for step in (-1, 0, 1)}
        candidates = sorted(n for n in near | _TRIAL_LENGTHS if 1 < n <= max(_TRIAL_LENGTHS))
        for symbol in condition.free_symbols & example.keys():
            for n in candidates:
                with contextlib.suppress(ZeroDivisionError):
                    if condition.xreplace(example | {symbol: sympy.Integer(n)}) == sympy.false:
                        found.add((labels[str(symbol)], n))
                        break
    return [{axis: n} for axis, n in sorted(found)]


def _rename_symbols(model: ir.Model, labels: dict[str, str]) -> None:
    """Name the tracer's symbols (`s77`) after their axes, and make those it fixed integers."""

    def rename(length: int | ir.SymbolicDim) -> int | str | ir.SymbolicDim:
        if isinstance(length, int) or length.value is None:
            return length
        if length.value.isdigit():
            return int(length.value)
        return re.sub(r"\w+", lambda word: labels.get(word[0], word[0]), length.value)

    results = [value for node in model.graph.all_nodes() for value in node.outputs]
    for value in [*model.graph.inputs, *results]:
        if value.shape is not None:
            value.shape = ir.Shape([rename(length) for length in value.shape])
