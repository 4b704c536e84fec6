"""Recipes from a user's factory function or a `.pt2` file."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ortkv_models.export.lines import located
from ortkv_models.export.recipe import Axes, Recipe, axis_label, named_tensors, path_name
from ortkv_models.export.tracing import program_axes
from ortkv_models.result import ExportError, brief

_EXPECTED = "(module, example inputs) or (module, example inputs, dynamic shapes)"


def load_factory(source: str) -> Recipe:
    location, _, name = source.rpartition(":")
    factory = getattr(_import(location), name, None)
    if not callable(factory):
        raise ExportError(
            f"{location} has no function '{name}'. Name one that returns {_EXPECTED}."
        )
    try:
        made = factory()
    except Exception as error:
        raise ExportError(f"Calling {source} failed with {located(error)}") from error
    if isinstance(made, Recipe):
        return made
    if not (isinstance(made, tuple | list) and len(made) in (2, 3)):
        raise ExportError(f"{source} returned a {type(made).__name__}. Expected {_EXPECTED}.")
    module, examples = made[:2]
    if not isinstance(module, nn.Module):
        raise ExportError(f"{source} gave a {type(module).__name__} first. Expected {_EXPECTED}.")
    if isinstance(examples, Mapping):
        args, kwargs = [], dict(examples)
    else:
        args, kwargs = list(examples) if isinstance(examples, tuple | list) else [examples], {}
    inputs = _name_arguments(module, args) | kwargs
    shapes = made[2] if len(made) == 3 else None
    axes = None if shapes is None else _read_dynamic_shapes(shapes, inputs)
    return Recipe(module.eval(), inputs, axes, by_position=len(args))


def load_program(path: Path) -> Recipe:
    if not path.is_file():
        raise ExportError(f"There is no file {path}.")
    try:
        program = torch.export.load(path)
    except Exception as error:
        raise ExportError(
            f"{path} could not be read ({brief(error)}). Save it with torch.export.save."
        ) from error
    if program.example_inputs is None:
        raise ExportError(f"{path} holds no example inputs. Save it again with them.")
    args, kwargs = program.example_inputs
    module = program.module()
    inputs = _name_arguments(module, list(args)) | dict(kwargs)
    axes = program_axes(program, list(named_tensors(inputs)))
    return Recipe(module, inputs, axes, by_position=len(args))


def _import(location: str) -> ModuleType:
    file = Path(location) if location.endswith(".py") else None
    if file and not file.is_file():
        raise ExportError(f"There is no file {file}.")
    # As under `python file.py` or `python -m`. It stays, since `forward` may import lazily.
    folder = str(file.resolve().parent if file else Path.cwd())
    if folder not in sys.path and location != "ortkv_models.built_in":
        sys.path.insert(0, folder)
    try:
        if file is None:
            return importlib.import_module(location)
        spec = importlib.util.spec_from_file_location(f"_ortkv_source_{file.stem}", file)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except Exception as error:
        raise ExportError(f"Importing {location} failed with {located(error)}") from error
    return module


def _name_arguments(module: nn.Module, args: list[Any]) -> dict[str, Any]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"input_{index}" for index in range(len(names), len(args))]
    return dict(zip(names, args, strict=False))


def _read_dynamic_shapes(shapes: Any, inputs: dict[str, Any]) -> Axes:
    """Read `dynamic_shapes` as `torch.export` takes them. Inputs left out are fixed."""
    if isinstance(shapes, tuple | list) and len(shapes) <= len(inputs):
        shapes = dict(zip(inputs, shapes, strict=False))
    if not isinstance(shapes, Mapping) or not set(shapes) <= set(inputs):
        raise ExportError(
            f"The dynamic shapes {shapes} do not match the inputs {', '.join(inputs)}. "
            f"Expected, for example, {{'{next(iter(inputs), 'x')}': {{0: 'batch'}}}}."
        )
    axes: Axes = {}
    for path, tensor in pytree.tree_flatten_with_path(inputs)[0]:
        if not isinstance(tensor, Tensor):
            continue
        name, entry = path_name(path), {**dict.fromkeys(inputs), **shapes}
        try:
            for key in path:
                entry = entry and key.get(entry)
            dims = entry.items() if isinstance(entry, Mapping) else enumerate(entry or ())
            axes[name] = {
                range(tensor.ndim)[axis]: _axis_name(dim, axis_label(name, axis % tensor.ndim))
                for axis, dim in dims
                if not (dim is None or isinstance(dim, int) or dim == torch.export.Dim.STATIC)
            }
        except (LookupError, TypeError) as error:
            raise ExportError(
                f"The dynamic shapes do not fit '{name}', whose shape is {list(tensor.shape)}. "
                "Expected {axis: name}."
            ) from error
    return axes


def _axis_name(dim: Any, default: str) -> str:
    name = dim if isinstance(dim, str) else getattr(dim, "__name__", default)
    return name if name.isidentifier() else default
