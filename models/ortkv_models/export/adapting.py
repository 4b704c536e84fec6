"""Changes to a model that PyTorch's reference shares with the graph. Each comes with a note."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ortkv_models.export.check import relative_error
from ortkv_models.export.draws import STEADY
from ortkv_models.export.operators import Restating, operator_name
from ortkv_models.export.recipe import Flat, Recipe, named_tensors
from ortkv_models.export.searches import AS_ON_A_GPU

_CASTS = {"to", "type", "type_as", "bfloat16", "_to_copy"}


def adapted(recipe: Recipe) -> Recipe:
    """The recipe in float32 if it computes in bfloat16, and with a GPU's neighbour searches."""
    with _Survey() as survey, warnings.catch_warnings(action="ignore"):
        before = _outputs(recipe)
    if searches := sorted(survey.operators & AS_ON_A_GPU.keys()):
        note = (
            f"{' and '.join(searches)} became the search that it is on a GPU. Where there are more "
            "neighbours than it may keep, or ties, its CPU kernel keeps others."
        )
        recipe = _within(recipe, lambda: Restating(AS_ON_A_GPU), note)
    module, inputs = recipe.module, named_tensors(recipe.inputs).values()
    tensors = itertools.chain(module.parameters(), module.buffers(), inputs, before)
    if survey.bfloat16 or any(map(_is_bfloat16, tensors)):
        recipe = _widened(recipe, before)
    return recipe


def _widened(recipe: Recipe, before: list[Tensor]) -> Recipe:
    """ONNX Runtime has few bfloat16 kernels, and a float32 holds each bfloat16 exactly."""
    recipe.module._apply(_widen)
    recipe = dataclasses.replace(recipe, inputs=pytree.tree_map(_widen, recipe.inputs))
    recipe = _within(recipe, _in_float32)
    note = "The model uses bfloat16. The graph holds the same weights, and computes in float32."
    errors = [
        relative_error(wide.double().numpy(), narrow.double().numpy())
        for wide, narrow in zip(_outputs(recipe), before, strict=False)
        if wide.shape == narrow.shape
    ]
    if errors:
        note += f" On the example, bfloat16 differs from that by {max(errors):.2g}."
    return dataclasses.replace(recipe, notes=[*recipe.notes, note])


def _outputs(recipe: Recipe) -> list[Tensor]:
    """Those for the example. A model that fails on it is reported later."""
    with contextlib.suppress(Exception), torch.no_grad(), Restating(STEADY):
        flat = Flat(recipe)
        result = flat.call([tensor.clone() for tensor in flat.example.values()])
        return list(named_tensors(result).values())
    return []


class _Survey(TorchFunctionMode):
    """Which operators a model calls, and whether any does more in bfloat16 than round to it."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: set[str] = set()
        self.bfloat16 = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.add(name := operator_name(func))
        result = func(*args, **(kwargs or {}))
        self.bfloat16 |= _is_bfloat16(result) and name not in _CASTS
        return result


class _Widening(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator_name(func) == "bfloat16":
            return args[0].float()
        args, kwargs = pytree.tree_map(_widen, (args, kwargs or {}))
        return func(*args, **kwargs)


@contextlib.contextmanager
def _in_float32() -> Iterator[None]:
    start = torch.autocast.__init__

    def disabled(self: torch.autocast, device_type: str, *args: Any, **kwargs: Any) -> None:
        start(self, device_type, enabled=False)

    with _Widening(), mock.patch.object(torch.autocast, "__init__", disabled):
        yield


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bfloat16


def _widen(value: Any) -> Any:
    if value is torch.bfloat16:
        return torch.float32
    return value.float() if _is_bfloat16(value) else value


class _Within(nn.Module):
    def __init__(self, model: nn.Module, context: Callable[[], AbstractContextManager]) -> None:
        super().__init__()
        self.model, self.context = model, context

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.context():
            return self.model(*args, **kwargs)


def _within(recipe: Recipe, context: Callable[[], AbstractContextManager], *notes: str) -> Recipe:
    module = _Within(recipe.module, context)
    return dataclasses.replace(
        recipe, module=module, name=str(recipe), notes=[*recipe.notes, *notes]
    )
