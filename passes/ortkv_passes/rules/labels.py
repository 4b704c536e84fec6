"""Ways to label axes that many rules share."""

from collections.abc import Hashable, Iterable

from ..ir.axes import Axes, Labels
from ..ir.graph import Node


def all_but(rank: int, mixed: Iterable[int]) -> list[Hashable | None]:
    """Each axis labelled with its position, except the mixed ones."""
    dropped = {axis % rank for axis in mixed} if rank else set()
    return [None if axis in dropped else axis for axis in range(rank)]


def mixing(node: Node, axes: Iterable[int] | None) -> Axes | None:
    """Row-wise from the first input to every output, except along `axes`. None if unknown."""
    if axes is None:
        return None
    labels = all_but(node.operand(0).rank, axes)
    return Axes([labels], [labels] * node.output_count)


def only(rank: int, *kept: int) -> list[Hashable | None]:
    return [axis if axis in kept else None for axis in range(rank)]


def aligned(node: Node, labels: Labels, start: int = 0) -> list[Labels]:
    """Labels for the inputs from `start` on, which broadcast against `labels` from the right."""
    ranks = [tensor.rank if tensor else 0 for tensor in node.inputs[start:]]
    return [
        [None] * (rank - len(labels)) + list(labels[max(len(labels) - rank, 0) :]) for rank in ranks
    ]
