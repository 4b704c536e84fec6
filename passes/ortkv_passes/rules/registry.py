"""How a rule is stated and registered."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from ..core.graph import Node

Labels = Sequence[Hashable | None]


@dataclass(frozen=True)
class Axes:
    """How an operator's axes correspond: a label for each axis of each input and output.

    A label that every output has is *row-wise*: row i of the outputs depends on row i alone of
    the inputs with that label, and not on i or the number of rows. A label that the outputs lack
    is summed over. None, or an input that is not listed, says that every entry may matter.
    """

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    broadcasts: bool = False  # an input of length 1 stands for every row
    mutual: bool = False  # and any input may be the one with length 1

    def of_input(self, index: int) -> Labels:
        return self.inputs[index] if index < len(self.inputs) else ()


Rule = Callable[[Node], Axes | None]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for the operators named, separated by spaces."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def axes_of(node: Node) -> Axes | None:
    """None means that the operator mixes everything, which is always safe to believe."""
    if node.op not in RULES or any(tensor.known_shape is None for tensor in node.operands):
        return None
    return RULES[node.op](node)


def all_but(rank: int, mixed: Iterable[int]) -> list[Hashable | None]:
    """Each axis labelled with its position, except the mixed ones."""
    dropped = {axis % rank for axis in mixed} if rank else set()
    return [None if axis in dropped else axis for axis in range(rank)]


def only(rank: int, *kept: int) -> list[Hashable | None]:
    return [axis if axis in kept else None for axis in range(rank)]


def aligned(node: Node, labels: Labels, start: int = 0) -> list[Labels]:
    """Labels for the inputs from `start` on, which broadcast against `labels` from the right."""
    ranks = [tensor.rank if tensor else 0 for tensor in node.inputs[start:]]
    return [
        [None] * (rank - len(labels)) + list(labels[max(len(labels) - rank, 0) :]) for rank in ranks
    ]
