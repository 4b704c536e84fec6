"""Carries a graph's nodes to a later opset, by the upgrades that are registered for them."""

from collections import ChainMap
from collections.abc import Callable, Iterable
from functools import cache
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from ..ir.protos import defined_names, names_read, subgraphs
from .walk import all_graphs

ADDED_AT = 14  # the opset in which an upgrade writes the nodes that it adds
Place = tuple[tuple[int, int], ...]  # of a subgraph: at each depth, which node and which of its own


class Edit:
    """One node that is being upgraded, and the nodes that are added around it."""

    def __init__(self, node: NodeProto, raiser: "Raiser", place: Place) -> None:
        self.node, self._raiser, self._place = node, raiser, place
        self.before: list[NodeProto] = []
        self.after: list[NodeProto] = []

    @property
    def dtype(self) -> int:
        """The element type of the first input. ONNX Runtime refuses a wrong guess at load."""
        return self._raiser.dtypes(self._place).get(self.node.input[0]) or TensorProto.FLOAT

    def is_read(self, name: str) -> bool:
        return name in self._raiser.read

    def stored(self, name: str) -> np.ndarray | None:
        """The value of a weight that no feed can replace."""
        return self._raiser.stored(name)

    def take(self, attribute: str, default: Any = None) -> Any:
        """Remove an attribute, and return its value."""
        for index, found in enumerate(self.node.attribute):
            if found.name == attribute:
                value = helper.get_attribute_value(found)
                del self.node.attribute[index]
                return value
        return default

    def set(self, **attributes: Any) -> None:
        self.node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())

    def become(self, op: str, *inputs: str, **attributes: Any) -> None:
        """Make the node another one, with the same name and outputs."""
        self.node.op_type = op
        del self.node.input[:], self.node.attribute[:]
        self.node.input.extend(inputs)
        self.set(**attributes)

    def fresh(self) -> str:
        return self._raiser.fresh(next(filter(None, self.node.output), ""))

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Add a node before this one, and return its output."""
        self.before.append(helper.make_node(op, inputs, [self.fresh()], **attributes))
        return self.before[-1].output[0]

    def then(self, op: str, *more_inputs: str, **attributes: Any) -> None:
        """Pass the node's first output through another node."""
        result, self.node.output[0] = self.node.output[0], self.fresh()
        inputs = [self.node.output[0], *more_inputs]
        self.after.insert(0, helper.make_node(op, inputs, [result], **attributes))

    def constant(self, value: Any, dtype: type = np.int64) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def number(self, value: Any) -> str:
        """A constant of the first input's type."""
        single, dtype = self.constant(value, np.float32), self.dtype
        return single if dtype == TensorProto.FLOAT else self.add("Cast", single, to=dtype)


Upgrade = Callable[[Edit], None]
UPGRADES: dict[tuple[str, int], Upgrade] = {}


def upgrade(ops: str, version: int) -> Callable[[Upgrade], Upgrade]:
    """Register what keeps the meaning of these operators when the opset reaches `version`."""

    def register(function: Upgrade) -> Upgrade:
        UPGRADES.update({(op, version): function for op in ops.split()})
        return function

    return register


class Raiser:
    """Raises one graph. `typed` gives it with inferred types, and is called only if need be."""

    def __init__(
        self,
        graph: GraphProto,
        typed: Callable[[], GraphProto],
        stored: Callable[[str], np.ndarray | None],
    ) -> None:
        _, *inner = all_graphs(graph)
        local = {name for subgraph in inner for name in defined_names(subgraph)}
        self._typed, self.dtypes = cache(typed), cache(self._dtypes)
        self.read = set(names_read(graph)) - {""}
        self.stored = lambda name: None if name in local else stored(name)
        self._taken, self._numbers = {*defined_names(graph), *local, *self.read}, count()

    def _dtypes(self, place: Place) -> ChainMap[str, int]:
        """The element types that a subgraph sees. Its siblings may use the same names."""
        graph = self._typed()
        for node, index in place:
            graph = [*subgraphs(graph.node[node])][index]
        values = (*graph.input, *graph.value_info, *graph.output)
        own = {v.name: dtype for v in values if (dtype := v.type.tensor_type.elem_type)}
        own |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        return self.dtypes(place[:-1]).new_child(own) if place else ChainMap(own)

    def fresh(self, near: str) -> str:
        names = (f"{near} (ortkv {number})" for number in self._numbers)
        return next(name for name in names if name not in self._taken)

    def raise_graph(self, graph: GraphProto, old: int, new: int, place: Place = ()) -> None:
        for position, node in enumerate(graph.node):
            for index, inner in enumerate(subgraphs(node)):
                self.raise_graph(inner, old, new, (*place, (position, index)))
        nodes = self._raised(graph.node, old, new, place)
        del graph.node[:]
        graph.node.extend(nodes)

    def _raised(
        self, nodes: Iterable[NodeProto], old: int, new: int, place: Place
    ) -> list[NodeProto]:
        result = []
        for node in nodes:
            edit = Edit(node, self, place)
            for version in range(old + 1, new + 1) if not node.domain else ():
                if change := UPGRADES.get((node.op_type, version)):
                    change(edit)
            before, after = (
                self._raised(added, ADDED_AT, new, place) for added in (edit.before, edit.after)
            )
            result += [*before, node, *after]
        return result
