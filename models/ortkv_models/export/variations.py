"""Inputs that a model was not traced with: other lengths and other data."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import sympy

from ortkv_format.styles import resample
from ortkv_models.export.recipe import Axes, Flat, Recipe, Shapes, axis_label
from ortkv_models.result import Feeds

_LONG = 259
_MOST_VALUES = 2**20
_LONGEST = 8200
_SCALES = (1.0, -1.0, 0.0, 30.0)


@dataclass(frozen=True)
class Variation:
    description: str
    feeds: Feeds | None
    """None where they would be too large to run."""
    changed: dict[str, int] = field(default_factory=dict)
    """The lengths of the dynamic axes that differ from the example's."""


def example_lengths(graph: ir.Graph, sample: Feeds) -> dict[str, int]:
    return {
        str(dim): length
        for value in graph.inputs
        for dim, length in zip(value.shape or (), sample[str(value.name)].shape, strict=True)
        if str(dim).isidentifier()
    }


def variations(
    recipe: Recipe, sample: Feeds, graph: ir.Graph, boundaries: Sequence[dict[str, int]]
) -> Iterator[Variation]:
    rng = np.random.default_rng(0)
    example = example_lengths(graph, sample)
    same = {name: array.shape for name, array in sample.items()}
    if recipe.draw:
        yield Variation("other data", recipe.draw(same, rng))
    else:
        for scale in _SCALES:
            yield Variation(f"other data (scaled by {scale:g})", resample(sample, same, rng, scale))

    chosen = list(recipe.lengths or ())
    done = []
    for lengths in [*(chosen or _spread(example)), *boundaries]:
        changed = {axis: n for axis, n in lengths.items() if example.get(axis, n) != n}
        if changed in done:
            continue
        shapes = same | _shapes(graph, example | changed)
        description = ", ".join(f"{axis}={length}" for axis, length in changed.items())
        if changed and (lengths in chosen or _affordable(shapes, same)):
            done.append(changed)
            feeds = recipe.draw(shapes, rng) if recipe.draw else resample(sample, shapes, rng)
            yield Variation(description, feeds, changed)
        elif changed and lengths in boundaries:
            done.append(changed)
            yield Variation(description, None, changed)


def free_axes(flat: Flat) -> Axes:
    """Find by trial the axes that PyTorch lets vary, alone or with others of their length."""
    sample = flat.sample()
    rng = np.random.default_rng(0)
    every = {(name, axis): n for name in sample for axis, n in enumerate(sample[name].shape)}

    def varies(group: list[tuple[str, int]]) -> bool:
        shapes = {
            name: tuple(n * 2 if (name, axis) in group else n for axis, n in enumerate(array.shape))
            for name, array in sample.items()
        }
        try:
            flat.run(resample(sample, shapes, rng))
        except Exception:
            return False
        return True

    axes: Axes = {name: {} for name in sample}
    for (name, axis), length in every.items():
        if axis in axes[name]:
            continue
        alike = [key for key in every if every[key] == length and key[1] not in axes[key[0]]]
        groups = [[(name, axis)], [key for key in alike if key[1] == axis], alike]
        for member, position in next(filter(varies, groups), []):
            axes[member][position] = axis_label(name, axis)
    return axes


def _spread(example: dict[str, int]) -> Iterator[dict[str, int]]:
    yield dict.fromkeys(example, 1)
    yield {axis: length + 1 + index for index, (axis, length) in enumerate(example.items())}
    for axis, length in example.items():
        for other in dict.fromkeys([1, length + 1, 2 * length, max(_LONG, length + 1)]):
            yield {axis: other}


def _shapes(graph: ir.Graph, lengths: dict[str, int]) -> Shapes:
    def evaluate(dim: str) -> int:
        return lengths[dim] if dim in lengths else int(sympy.parse_expr(dim, dict(lengths)))

    shapes = {}
    for value in graph.inputs:
        try:
            shapes[str(value.name)] = tuple(evaluate(str(dim)) for dim in value.shape or ())
        except TypeError:  # a formula in a symbol that is no axis: keep the example's shape
            continue
    return shapes


def _affordable(shapes: Shapes, example: Shapes) -> bool:
    def values(of: Shapes) -> int:
        return sum(map(math.prod, of.values()))

    def longest(of: Shapes) -> int:
        return max(length for shape in of.values() for length in shape)

    few_values = values(shapes) <= max(_MOST_VALUES, 2 * values(example))
    return few_values and longest(shapes) <= max(_LONGEST, 2 * longest(example))
