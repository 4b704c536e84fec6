"""The topology index: an immutable snapshot of the nodes that some tensors depend on."""

from collections.abc import Callable, Iterable
from functools import cached_property

from .graph import Node, Tensor


class Topology:
    """Nodes in a sorted order, with their edges indexed by dense ids.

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
    def producers(self) -> list[list[int]]:
        """For each node, the ids of those that make its operands and measure its lengths."""
        ids, read = self.ids, ((*node.operands, *node.needs) for node in self.nodes)
        return [[ids[x.node] for x in tensors if x.node in ids] for tensors in read]

    @cached_property
    def _readers(self) -> dict[Tensor, dict[Node, None]]:
        readers: dict[Tensor, dict[Node, None]] = {}
        for node in self.nodes:
            for tensor in node.operands:
                readers.setdefault(tensor, {})[node] = None
        return readers

    def readers(self, tensor: Tensor) -> list[Node]:
        return list(self._readers.get(tensor, ()))
