"""Export a recipe: trace it, compare the graph with PyTorch, and only then move it into place."""

import contextlib
import io
import itertools
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ortkv_models import tracing
from ortkv_models.check import check
from ortkv_models.probes import Probe, example_lengths, probes
from ortkv_models.recipe import Flat, Recipe
from ortkv_models.result import Exported, Exporter, ExportError, brief

_TRACERS = {"dynamo": tracing.dynamo, "torchscript": tracing.torchscript}
_LARGEST_SINGLE_FILE = 1_900_000_000  # protobuf stops at 2 GiB


def export(recipe: Recipe, path: Path, *, exporter: Exporter | None = None) -> Exported:
    """Write `path` with the first exporter whose graph matches PyTorch."""
    if exporter not in (None, *_TRACERS):
        raise ExportError(f"Unknown exporter '{exporter}'. Expected {' or '.join(_TRACERS)}.")
    if path.is_dir():
        raise ExportError(f"{path} is a folder. Name a file, such as {path / 'model.onnx'}.")
    flat = Flat(recipe)
    outputs = _output_names(recipe, flat)
    order: list[Exporter] = [exporter] if exporter else ["dynamo", "torchscript"]
    failures: list[str] = []
    cautions: list[str] = []
    for name in order:
        with _folder_beside(path) as folder:
            try:
                with _quiet(), torch.no_grad():
                    trace = _TRACERS[name](flat, recipe.axes, outputs, folder)
                    _save(trace.model, folder / path.name, _data_name(path))
                    graph, sample = trace.model.graph, flat.sample()
                    others = probes(recipe, sample, graph, trace.outside)
                    trials = itertools.chain([Probe("the example", sample)], others)
                    notes = check(folder / path.name, flat, trials, example_lengths(graph, sample))
            except OSError:
                raise
            except Exception as error:
                reason = str(error) if isinstance(error, ExportError) else brief(error)
                failures.append(f"The {name} exporter failed: {reason}")
                if isinstance(error, GuardOnDataDependentSymNode):
                    cautions.append(
                        "The model branches on a tensor's value, and the graph holds only the "
                        "branch that the example took. No test input showed a difference."
                    )
                continue
            _move_into_place(folder, path)
        sample = {str(value.name): sample[str(value.name)] for value in graph.inputs}
        return Exported(path, recipe.roles, sample, name, failures + cautions + notes)
    raise ExportError(
        f"Could not export {type(recipe.module).__name__}, and wrote nothing.\n  "
        + "\n  ".join(failures)
        + "\nTracing freezes any Python branch, loop or int() on a tensor's values or lengths. "
        "Use torch.where or torch.cond there, or return dynamic shapes that leave the axis fixed."
    )


def _output_names(recipe: Recipe, flat: Flat) -> list[str]:
    model = type(recipe.module).__name__
    if not flat.example:
        raise ExportError(f"The example inputs of {model} hold no tensor. Give torch tensors.")
    try:
        with _quiet():
            names = list(flat.run(flat.sample()))
    except Exception as error:
        raise ExportError(f"{model} fails on its example inputs with {brief(error)}") from error
    if not names:
        raise ExportError(
            f"{model} returns no tensor. Return tensors, alone or in a tuple or dict."
        )
    return [f"{name}_out" if name in flat.example else name for name in recipe.outputs or names]


def _save(model: ir.Model, path: Path, data_name: str) -> None:
    # Stack traces hold the paths of the machine that exported.
    ClearMetadataAndDocStringPass()(model)
    graph = model.graph
    results = [value for node in graph.all_nodes() for value in node.outputs]
    for value in [*graph.inputs, *graph.initializers.values(), *results]:
        value.metadata_props.clear()
    weights = sum(
        value.const_value.nbytes
        for value in graph.initializers.values()
        if value.const_value is not None
    )
    ir.save(model, path, external_data=data_name if weights > _LARGEST_SINGLE_FILE else None)


def _data_name(path: Path) -> str:
    """A free name for external weights, so that an earlier export is whole until it is replaced."""
    names = (f"{path.name}{f'.{n}' if n else ''}.data" for n in itertools.count())
    return next(name for name in names if not path.with_name(name).exists())


def _move_into_place(folder: Path, path: Path) -> None:
    for data in folder.glob("*.data"):
        if data.name != path.name:
            data.replace(path.with_name(data.name))
    (folder / path.name).replace(path)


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
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(level)
