"""PyTorch's two ONNX exporters, and what tracing assumed about lengths."""

import contextlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
import torch
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants
from torch._dynamo.exc import UserError
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shape_config

from ortkv_format.styles import resample
from ortkv_models.export.experts import group_by_expert
from ortkv_models.export.lengths import Decisions, watching
from ortkv_models.export.lines import Line, in_stack_trace
from ortkv_models.export.loops import NotAScan
from ortkv_models.export.recipe import Axes, Flat, axis_label
from ortkv_models.export.scans import close_scans
from ortkv_models.export.values import Recording, Replaying
from ortkv_models.export.variations import free_axes
from ortkv_models.result import Feeds

_STACK_TRACE = "pkg.torch.onnx.stack_trace"
_AROUND = [(sign, step) for sign in (-1, 1) for step in (-1, 0, 1)]
_TRIAL_LENGTHS = {*range(2, 10), *(2**power for power in range(4, 25))}


@dataclass(frozen=True)
class Trace:
    model: ir.Model
    branches: dict[sympy.Basic, Line] = field(default_factory=dict)
    """The conditions on named axes that held where the model branched, in the order met."""
    origins: dict[str, Line] = field(default_factory=dict)
    """The line behind each node, by name."""


class Tracer:
    """Traces one model. What the dynamo exporter learns also helps to check its fallback."""

    def __init__(self, flat: Flat, axes: Axes | None, outputs: list[str]) -> None:
        self.flat, self.axes, self.outputs = flat, axes, outputs
        self.boundaries: list[dict[str, int]] = []
        """Lengths that break what tracing assumed. An ONNX graph does not enforce that."""
        self.decisions = Decisions()
        """Those of the latest trace by dynamo, also if it failed."""

    def dynamo(self, follow_values: bool = False, other_side: Feeds | None = None) -> Trace:
        """With `follow_values`, a branch on a tensor's value goes the way that the example does.

        `other_side` replaces the example, to trace what a branch on a length left out.
        """
        axes, names = self.axes, list(self.flat.example)
        # The other side of `n == 1` fixes that length, and rightly.
        kind = Dim.AUTO if axes is None or other_side else Dim.DYNAMIC
        try:
            program = self._program(other_side, kind, follow_values)
            apart = None if other_side or self._keeps_axes(program) else self._apart()
        except UserError:  # A dynamic axis was fixed.
            if other_side or not (apart := self._apart()):
                raise
        if apart:
            program = self._program(apart, kind, follow_values)
        lengths = _symbolic_lengths(program, names)
        labels: dict[str, str] = {}
        for (name, axis), length in lengths.items():
            if str(length).isidentifier():
                given = (axes or {}).get(name, {})
                labels.setdefault(str(length), given.get(axis, axis_label(name, axis)))
        self.boundaries += _boundaries(list(lengths.values()), labels)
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
        branches = _named_branches(self.decisions, list(lengths.values()), labels)
        return Trace(converted.model, branches, _origins(converted.model))

    def torchscript(self, folder: Path) -> Trace:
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
        return Trace(ir.load(path))

    def _program(self, feeds: Feeds | None, kind: Any, follow_values: bool) -> ExportedProgram:
        shapes = tuple(
            dict.fromkeys(
                range(tensor.ndim) if self.axes is None else self.axes.get(name, ()), kind
            )
            for name, tensor in self.flat.example.items()
        )
        self.decisions = Decisions()
        with Recording() as recording:
            if follow_values:
                self.flat.run(feeds or self.flat.sample())
        with (
            # Without this, an axis whose example length is 1 would always be fixed.
            shape_config.patch(backed_size_oblivious=True),
            Replaying(recording, self.decisions.on_values),
            watching(self.decisions, follow_values),
        ):
            try:
                return torch.export.export(
                    self.flat, self._examples(feeds), dynamic_shapes=(shapes,)
                )
            except NotAScan:
                self.flat.scans = False
        return self._program(feeds, kind, follow_values)

    def _labels(self) -> list[str]:
        return [*dict.fromkeys(n for given in (self.axes or {}).values() for n in given.values())]

    def _keeps_axes(self, program: ExportedProgram) -> bool:
        lengths = _symbolic_lengths(program, list(self.flat.example)).values()
        return len({str(n) for n in lengths if str(n).isidentifier()}) >= len(self._labels())

    def _apart(self) -> Feeds | None:
        """Another example, if a branch on `==` tied an axis to what it equals only in this one."""
        if not (self.axes and any(isinstance(c, sympy.Eq) for c in self.decisions.branches)):
            return None
        named = self._labels()
        steps = {label: 2**index for index, label in enumerate(named)}  # No two sums grow alike.
        sample = self.flat.sample()
        shapes = {name: list(array.shape) for name, array in sample.items()}
        for name, given in self.axes.items():
            for axis, label in given.items():
                shapes[name][axis] += steps[label]
        feeds = resample(sample, shapes, np.random.default_rng(0))
        try:
            self.flat.run(feeds)
        except Exception:  # They must be equal.
            return None
        return feeds

    def _examples(self, feeds: Feeds | None = None) -> tuple[torch.Tensor, ...]:
        # Copies: one tensor given for two arguments would be traced as a single input.
        if feeds is not None:
            return tuple(torch.tensor(feeds[name]) for name in self.flat.example)
        return tuple(tensor.detach().clone() for tensor in self.flat.example.values())


def _named_branches(
    decisions: Decisions, lengths: list[torch.SymInt], labels: dict[str, str]
) -> dict[sympy.Basic, Line]:
    named = {}
    for condition, line in decisions.branches.items() if lengths else ():
        condition = lengths[0].node.shape_env.replace(condition)
        if condition.free_symbols and all(str(s) in labels for s in condition.free_symbols):
            symbols = {
                s: sympy.Symbol(labels[str(s)], integer=True) for s in condition.free_symbols
            }
            named[condition.xreplace(symbols)] = line
    return named


def _origins(model: ir.Model) -> dict[str, Line]:
    stacks = {str(n.name): n.metadata_props.get(_STACK_TRACE, "") for n in model.graph.all_nodes()}
    lines = {stack: in_stack_trace(stack) for stack in set(stacks.values())}
    return {name: line for name, stack in stacks.items() if (line := lines[stack])}


def _tidy(model: ir.Model) -> None:
    """In place of the exporter's optimiser, whose pattern rules take quadratic time."""
    passes.InlinePass()(model)
    fold_constants(model, onnx_shape_inference=True)
    group_by_expert(model.graph)
    passes.RemoveUnusedNodesPass()(model)
    close_scans(model)
    ir.passes.Sequential(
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
        # Where one length meets another, as in `a != b`.
        gaps = [(r.lhs - r.rhs).xreplace(example) for r in condition.atoms(sympy.Rel)]
        shifts = {s * int(gap) + i for gap in gaps if gap.is_Integer for s, i in _AROUND}
        for symbol in condition.free_symbols & example.keys():
            trials = near | _TRIAL_LENGTHS | {int(example[symbol]) + shift for shift in shifts}
            for n in sorted(n for n in trials if 1 < n <= max(_TRIAL_LENGTHS)):
                with contextlib.suppress(ZeroDivisionError):
                    if condition.xreplace(example | {symbol: sympy.Integer(n)}) == sympy.false:
                        found.add((labels[str(symbol)], n))
                        break
    traced = {labels[str(symbol)]: int(n) for symbol, n in example.items()}
    return [traced | {axis: n} for axis, n in sorted(found)]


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
