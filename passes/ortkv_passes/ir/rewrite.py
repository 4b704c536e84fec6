"""The walk that every pass shares: build each node again, in order, on its new operands."""

from collections.abc import Callable, Mapping, Sequence

from . import dims
from .build import remake
from .dims import Atom, Dim
from .graph import Node, Tensor
from .topology import Topology

# Takes an old node, and its outputs built again on the new operands. Returns those to use.
Visitor = Callable[[Node, Sequence[Tensor]], Sequence[Tensor]]


class Rewrite:
    """A map from old tensors to new ones, and from the lengths read off them to new lengths."""

    def __init__(self, tensors: Mapping[Tensor, Tensor] | None = None) -> None:
        self.tensors = dict(tensors or {})
        self.lengths: dict[Atom, Dim] = {}

    def __getitem__(self, tensor: Tensor) -> Tensor:
        return self.tensors.get(tensor, tensor)

    def inputs(self, node: Node) -> list[Tensor | None]:
        """The node's new operands. What is built next is derived from this node."""
        node.graph.origin = node.origin
        return [tensor and self[tensor] for tensor in node.inputs]

    def remake(self, node: Node) -> Sequence[Tensor]:
        return remake(node, self.inputs(node), self.lengths if node.atoms else None)

    def record(self, node: Node, outputs: Sequence[Tensor]) -> None:
        measures = node.graph.measures
        for old, new in zip(node.outputs, outputs, strict=True):
            if self.tensors.setdefault(old, new) is old or node.op == "input":
                continue
            for axis, dim in enumerate(old.known_shape or ()):
                if (atom := dims.as_atom(dim)) and measures.get(atom) == (old, axis):
                    self.lengths.setdefault(atom, self[old].shape[axis])

    def run(self, outputs: Sequence[Tensor], visit: Visitor | None = None) -> list[Tensor]:
        for node in Topology(outputs, self.tensors.__contains__).nodes:
            remade = self.remake(node)
            self.record(node, visit(node, remade) if visit else remade)
        return [self[tensor] for tensor in outputs]
