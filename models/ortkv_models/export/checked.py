"""Export a recipe: trace it, compare the graph with PyTorch, and only then move it into place."""

import contextlib
import dataclasses
import io
import itertools
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from ortkv_models.export.branches import Branches
from ortkv_models.export.check import TOLERANCE, Mismatch, check, relative_error
from ortkv_models.export.draws import has_draws, steadied
from ortkv_models.export.failures import (
    Failure,
    diagnose,
    frozen_values,
    random_draws,
    refusal,
)
from ortkv_models.export.left_out import require_tensors
from ortkv_models.export.lines import Line, located
from ortkv_models.export.recipe import Flat, Recipe
from ortkv_models.export.tracing import Tracer
from ortkv_models.export.variations import Variation, example_lengths, variations
from ortkv_models.result import Exported, Exporter, ExportError, brief

_EXPORTERS: list[Exporter] = ["dynamo", "torchscript"]
# The last lets dynamo follow the example through a branch on a value, as TorchScript always does.
_ATTEMPTS: list[tuple[Exporter, bool]] = [
    ("dynamo", False),
    ("torchscript", False),
    ("dynamo", True),
]
_MOST_BRANCHES = 8
_DRAWS = (
    "The model draws random values, so its results vary from run to run, and from PyTorch's. It "
    "was checked with one fixed sequence in their place."
)
_LARGEST_SINGLE_FILE = 1_900_000_000  # protobuf stops at 2 GiB


def export(recipe: Recipe, path: Path, *, exporter: Exporter | None = None) -> Exported:
    """Write `path` with the first exporter whose graph matches PyTorch."""
    if exporter not in (None, *_EXPORTERS):
        raise ExportError(f"Unknown exporter '{exporter}'. Expected {' or '.join(_EXPORTERS)}.")
    if path.is_dir():
        raise ExportError(f"{path} is a folder. Name a file, such as {path / 'model.onnx'}.")
    require_tensors(recipe.inputs)
    flat = Flat(recipe)
    tracer = Tracer(flat, recipe.axes, _output_names(recipe, flat))
    failures: list[Failure] = []
    for name, follow_values in _ATTEMPTS:
        on_values = [failure for failure in failures if failure.reads_values]
        if exporter not in (None, name) or (follow_values and not on_values):
            continue
        attempt = _Attempt(recipe, tracer, name, follow_values)
        with _folder_beside(path) as folder:
            try:
                with _quiet(), _unfused(), torch.no_grad():
                    graph, notes = attempt.write(folder / path.name, _data_files(path)[0].name)
            except OSError:
                raise
            except Exception as error:
                failures.append(attempt.failure(error))
                continue
            _move_into_place(folder, path)
        sample = flat.sample()
        sample = {str(value.name): sample[str(value.name)] for value in graph.inputs}
        if unread := [key for key in flat.example if key not in sample]:
            notes.append(f"No output depends on {', '.join(unread)}, which the graph leaves out.")
        earlier = [] if follow_values else [str(failure) for failure in failures]
        if on_values:
            lines = tracer.decisions.on_values if follow_values else []
            earlier.append(frozen_values([on_values[0].line, *lines]))
        return Exported(path, recipe.roles, sample, name, [*earlier, *notes, *recipe.notes])
    raise refusal(str(recipe), failures)


class _Attempt:
    """One exporter's try at a graph that passes the check."""

    def __init__(self, recipe: Recipe, tracer: Tracer, name: Exporter, follow_values: bool) -> None:
        self.recipe, self.tracer, self.name = recipe, tracer, name
        self.follow_values = follow_values
        self.origins: dict[str, Line] = {}
        self.branch: Line | None = None
        """The branch on a length that the latest mismatch lay beyond."""

    def write(self, path: Path, data_name: str) -> tuple[ir.Graph, list[str]]:
        tracer, flat = self.tracer, self.tracer.flat
        is_dynamo = self.name == "dynamo"
        first = tracer.dynamo(self.follow_values) if is_dynamo else tracer.torchscript(path.parent)
        self.origins, branches, sample = first.origins, Branches(first), flat.sample()
        example = example_lengths(first.model.graph, sample)
        joined: list[str] = []
        while True:
            model = branches.model()
            _save(model, path, data_name)
            others = variations(self.recipe, sample, model.graph, tracer.boundaries)
            located_others = (_with_branch(other, branches, example) for other in others)
            trials = itertools.chain([Variation("the example", sample)], located_others)
            try:
                if has_draws(model):
                    notes = [_DRAWS, *check(steadied(path), flat, trials, example)]
                else:
                    notes = check(path, flat, trials, example)
                return model.graph, [*joined, *notes]
            except Mismatch as mismatch:
                lengths = example | mismatch.variation.changed
                condition, self.branch = branches.departure(lengths) or (None, self.branch)
                # An If on a length that grows could not be cached, and TorchScript may need none.
                if condition is None or len(joined) == _MOST_BRANCHES or self.recipe.roles.grow:
                    raise
                try:
                    other = tracer.dynamo(self.follow_values, mismatch.variation.feeds)
                    branches.add(lengths, condition, other)
                    branches.model()
                except Exception as error:
                    reason = f"{mismatch}, and that side did not export ({brief(error)})"
                    raise Mismatch(reason, mismatch.variation) from None
                # That trace may have fixed a length, which then leaves no condition to break.
                tracer.boundaries += [
                    lengths | {axis: n}
                    for axis, length in lengths.items()
                    for n in (length, length + 1, 2 * length + 1)
                ]
                joined.append(f"The graph holds both sides of {condition}, from {self.branch}")

    def failure(self, error: Exception) -> Failure:
        decisions = self.tracer.decisions
        on_length = decisions.fixed[0] if decisions.fixed else self.branch
        who = f"{self.name} exporter" + ", following the example's values," * self.follow_values
        return diagnose(who, error, on_length, self.origins)


def _with_branch(variation: Variation, branches: Branches, example: dict[str, int]) -> Variation:
    """Name the line that makes lengths matter which are too large to run."""
    if variation.feeds is None and (branch := branches.departure(example | variation.changed)):
        return dataclasses.replace(variation, description=f"{variation.description} ({branch[1]})")
    return variation


def _output_names(recipe: Recipe, flat: Flat) -> list[str]:
    if not flat.example:
        raise ExportError(f"The example inputs of {recipe} hold no tensor. Give torch tensors.")
    try:
        with _quiet():
            first, second = flat.run(flat.sample()), flat.run(flat.sample())
        names = list(first)
    except Exception as error:
        raise ExportError(f"{recipe} fails on its example inputs with {located(error)}") from error
    if any(relative_error(first[n], second[n]) > TOLERANCE for n in names):
        raise ExportError(
            f"{recipe} gives different outputs for the same inputs, so no export can be checked. "
            "Make its state or its draws an input, or draw with rand_like or randn_like."
            + "".join(f"\n  {line}" for line in random_draws(lambda: flat.run(flat.sample())))
        )
    if not names:
        raise ExportError(
            f"{recipe} returns no tensor. Return tensors, alone or in a tuple or dict."
        )
    return [f"{name}_out" if name in flat.example else name for name in recipe.outputs or names]


def _save(model: ir.Model, path: Path, data_name: str) -> None:
    # Stack traces hold the paths of the machine that exported.
    ClearMetadataAndDocStringPass()(model)
    graph, stored = model.graph, model.graph.initializers.values()
    results = [value for node in graph.all_nodes() for value in node.outputs]
    for value in [*graph.inputs, *stored, *results]:
        value.metadata_props.clear()
    weights = sum(value.const_value.nbytes for value in stored if value.const_value is not None)
    ir.save(model, path, external_data=data_name if weights > _LARGEST_SINGLE_FILE else None)


def _data_files(path: Path) -> tuple[Path, Path]:
    """Where new external weights go, and where those of the export that they replace are.

    The names alternate, so that the earlier export is whole until its graph is replaced.
    """
    first, second = (path.with_name(path.name + suffix) for suffix in (".data", ".2.data"))
    return (second, first) if first.exists() else (first, second)


def _move_into_place(folder: Path, path: Path) -> None:
    new, old = _data_files(path)
    external = (folder / new.name).exists()
    if external:
        (folder / new.name).replace(new)
    (folder / path.name).replace(path)
    if external:
        old.unlink(missing_ok=True)


@contextlib.contextmanager
def _folder_beside(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
            yield Path(folder)
    except OSError as error:
        raise ExportError(f"Could not write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters print pages about failures that the fallback then recovers from."""
    with contextlib.ExitStack() as undo, open(os.devnull, "wb") as nowhere:
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        # When TorchScript fails, its C++ prints the whole graph, and no option turns that off.
        sys.stdout.flush()
        undo.callback(os.close, original := os.dup(1))
        undo.callback(os.dup2, original, 1)
        os.dup2(nowhere.fileno(), 1)
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.enter_context(contextlib.redirect_stdout(io.StringIO()))
        undo.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield


@contextlib.contextmanager
def _unfused() -> Iterator[None]:
    """Without gradients `nn.Transformer` layers switch to fused kernels that have no ONNX form."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)
