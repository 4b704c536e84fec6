"""The topology index: an immutable snapshot of the nodes that some tensors depend on."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from .graph import Node, Tensor


class Topology:
    """Nodes in a sorted order, with degrees and edges as arrays indexed by dense ids.

    `stop_at` marks tensors to treat as given: their producers are left out.
    """

    def __init__(
        self, outputs: Iterable[Tensor], stop_at: Callable[[Tensor], bool] | None = None
    ) -> None:
        self.outputs = tuple(outputs)
        reached: set[Node] = set()
        given: dict[Tensor, None] = {}
        pending = list(self.outputs)
        while pending:
            tensor = pending.pop()
            if stop_at is not None and stop_at(tensor):
                given[tensor] = None
            elif tensor.node not in reached:
                reached.add(tensor.node)
                pending += tensor.node.operands
                pending += tensor.node.needs
        # A node is built after its operands, so the order of building is a sorted one.
        self.nodes = tuple(sorted(reached, key=lambda node: node.id))
        self.given = tuple(sorted(given, key=lambda tensor: (tensor.node.id, tensor.index)))

    @cached_property
    def ids(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.nodes)}

    @cached_property
    def edges(self) -> np.ndarray:
        """Rows of (producer, consumer), sorted by consumer."""
        ids = self.ids
        pairs = [
            (ids[tensor.node], consumer)
            for consumer, node in enumerate(self.nodes)
            for tensor in (*node.operands, *node.needs)
            if tensor.node in ids
        ]
        return np.array(pairs, np.int64).reshape(-1, 2)

    @cached_property
    def in_degree(self) -> np.ndarray:
        return np.bincount(self.edges[:, 1], minlength=len(self.nodes))

    @cached_property
    def out_degree(self) -> np.ndarray:
        return np.bincount(self.edges[:, 0], minlength=len(self.nodes))

    @cached_property
    def producers(self) -> list[list[int]]:
        return _rows(self.edges[:, 0], self.in_degree)

    @cached_property
    def consumers(self) -> list[list[int]]:
        return _rows(self.edges[np.argsort(self.edges[:, 0], kind="stable"), 1], self.out_degree)

    def readers(self, tensor: Tensor) -> list[Node]:
        if tensor.node not in self.ids:
            return []
        nodes = dict.fromkeys(self.nodes[index] for index in self.consumers[self.ids[tensor.node]])
        return [node for node in nodes if tensor in node.inputs]


def _rows(values: np.ndarray, counts: np.ndarray) -> list[list[int]]:
    flat, ends = values.tolist(), np.cumsum(counts).tolist()
    return [flat[start:end] for start, end in zip([0, *ends], ends, strict=False)]
