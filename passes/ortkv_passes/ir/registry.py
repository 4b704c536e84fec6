"""What is known of each operator. Other files fill these tables, by decorating a function."""

from collections.abc import Callable
from typing import TypeVar

from onnx import FunctionProto

from .axes import Axes
from .graph import Node, Tensor, Type

Entry = TypeVar("Entry")


class Registry(dict[str, Callable[[Node], Entry]]):
    def add(self, names: str) -> Callable[[Callable[[Node], Entry]], Callable[[Node], Entry]]:
        """Register a function for the operators named, separated by spaces."""

        def register(function: Callable[[Node], Entry]) -> Callable[[Node], Entry]:
            self.update(dict.fromkeys(names.split(), function))
            return function

        return register


RULES = Registry[Axes | None]()
rule = RULES.add
# ONNX does not know our own operators, so each states these.
RESULTS = Registry[Type | list[Type] | None]()  # of every output or of each; None asks ONNX
SIMPLIFIERS = Registry[Tensor | None]()  # a simpler tensor equal to the result, tried when built
BODIES = Registry[FunctionProto]()  # its meaning in standard operators


def axes_of(node: Node) -> Axes | None:
    """None means that the operator mixes everything, which is always safe to believe."""
    if node.op not in RULES or any(tensor.known_shape is None for tensor in node.operands):
        return None
    return RULES[node.op](node)
