"""A PyTorch model with all that is needed to export it and to check the result."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ortkv_models.export.complex_numbers import ViewingParts
from ortkv_models.export.draws import STEADY
from ortkv_models.export.library import restating_transformers
from ortkv_models.export.loops import with_scans
from ortkv_models.export.operators import RESTATED, Restating
from ortkv_models.result import Feeds, Roles

Axes = dict[str, dict[int, str]]
"""For each input, the names of its dynamic axes. Axes with one name have one length."""
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Recipe:
    module: nn.Module
    inputs: dict[str, Any]
    """Example arguments by name. Tensors become inputs, and anything else a constant."""
    axes: Axes | None = None
    """None makes every axis dynamic that can be."""
    roles: Roles = field(default_factory=Roles)
    outputs: Sequence[str] | None = None
    """Names for the outputs. By default the keys of a returned mapping, or else numbers."""
    lengths: Sequence[dict[str, int]] | None = None
    """Lengths of the named axes at which to check the export. By default, a spread of them."""
    draw: Callable[[Shapes, np.random.Generator], Feeds] | None = None
    """Makes valid inputs to check with. By default the examples are resampled."""
    by_position: int = 0
    """How many of the leading `inputs` are passed by position and not by name."""
    name: str | None = None
    """What errors call the model. By default its class."""
    notes: Sequence[str] = ()
    """What the user should be told of the graph, whichever exporter makes it."""

    def __str__(self) -> str:
        return self.name or type(self.module).__name__


class Flat(nn.Module):
    """A recipe's module as both exporters want it: tensors in, a tuple of tensors out."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.model = recipe.module
        self.by_position = recipe.by_position
        self.leaves, self.structure = pytree.tree_flatten(recipe.inputs)
        self.example = named_tensors(recipe.inputs)
        self.scans = True
        """Whether loops over a length are traced as scans. As written, they fix it."""

    def call(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        arguments = list(pytree.tree_unflatten(leaves, self.structure).items())
        positional = [value for _, value in arguments[: self.by_position]]
        return self.model(*positional, **dict(arguments[self.by_position :]))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        call = partial(with_scans, self.model, self.call) if self.scans else self.call
        # Only tracing comes here: `run` keeps PyTorch's operators.
        with Restating(RESTATED), ViewingParts(), restating_transformers(self.model):
            results = named_tensors(call(tensors)).values()
        # Dynamo would give an input that is returned the name of the output.
        return tuple(y.clone() if any(y is x for x in tensors) else y for y in results)

    def run(self, feeds: Feeds) -> Feeds:
        """PyTorch's outputs by name. The feeds are copied, as a model may write into them."""
        with torch.no_grad(), Restating(STEADY):
            result = self.call([torch.tensor(feeds[name]) for name in self.example])
        return {name: tensor.numpy() for name, tensor in named_tensors(result).items()}

    def sample(self) -> Feeds:
        return {name: tensor.detach().numpy().copy() for name, tensor in self.example.items()}


def named_tensors(tree: Any) -> dict[str, Tensor]:
    """The tensors in nested containers, each named after its keys."""
    leaves, _ = pytree.tree_flatten_with_path(tree)
    return {path_name(path): leaf for path, leaf in leaves if isinstance(leaf, Tensor)}


def axis_label(name: str, axis: int) -> str:
    return re.sub(r"\W", "_", f"{name}_{axis}")


def path_name(path: Sequence[Any]) -> str:
    keys = [str(entry).strip("[]'.") for entry in path]  # each prints as [0], ['key'] or .name
    if not keys or keys[0].isdigit():
        keys.insert(0, "output")
    return "_".join(keys)
