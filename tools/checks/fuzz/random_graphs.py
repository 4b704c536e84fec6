"""Random graphs over joined anchors and queries, built from a `random.Random`."""

from dataclasses import dataclass
from itertools import count

import numpy as np
from onnx import defs, helper

from tools.graphs.build import from_nodes, value_info

END = 2**63 - 1


@dataclass(frozen=True)
class Axis:
    key: object  # equal keys are equal lengths
    size: int | None  # None if it is dynamic
    length: str | None = None  # the tensor that holds a dynamic length
    rows: bool = False  # it holds query rows, alone or with others
    factors: tuple = ()


def fixed(size):
    return Axis(size, size)


@dataclass(frozen=True)
class Value:
    name: str
    axes: tuple

    @property
    def rank(self):
        return len(self.axes)


class TooOld(Exception):
    """The graph's opset cannot spell a node."""


class Builder:
    def __init__(self, rng, opset, has_joined_input):
        self.rng, self.opset, self.has_joined_input = rng, opset, has_joined_input
        self.numbers = np.random.default_rng(rng.randrange(1000))
        self.nodes, self.constants, self.inputs, self.pool = [], {}, [], []
        self.wrapped = {}  # the kind of each input that is not a plain tensor
        self.slides = False  # every mask that hides later rows has a window too
        self._ids = count()
        self.batch = self.joined = self.anchors = self.queries = None  # axes

    def node(self, op, *inputs, outputs=1, **attrs):
        names = [f"v{next(self._ids)}" for _ in range(outputs)]
        given = [x.name if isinstance(x, Value) else x for x in inputs]
        if self.opset < 14:
            given, attrs = self._as_of_old(op, given, attrs)
        self.nodes.append(helper.make_node(op, given, names, f"{op}_{names[0]}", **attrs))
        return names[0] if outputs == 1 else names

    def _as_of_old(self, op, given, attrs):
        """Inputs that were once attributes become them."""
        if not defs.has(op, self.opset):
            raise TooOld
        old, attrs = defs.get_schema(op, self.opset), dict(attrs)
        for formal, name in list(zip(defs.get_schema(op, 14).inputs, given, strict=False))[
            old.max_input :
        ]:
            attribute = "value" if formal.name == "constant_value" else formal.name
            if name not in self.constants or attribute not in old.attributes:
                raise TooOld
            attrs[attribute] = self.constants[name].tolist()
        return given[: old.max_input], attrs

    def attempt(self, step, *arguments):
        """The step's result. One that declines leaves no node behind."""
        count = len(self.nodes)
        try:
            result = step(self, *arguments)
        except TooOld:
            result = None
        if result is None:
            del self.nodes[count:]
        return result

    def constant(self, value, dtype=np.int64):
        name = f"c{next(self._ids)}"
        self.constants[name] = np.array(value, dtype)
        return name

    def weight(self, *shape):
        return self.constant(self.numbers.normal(size=shape) * 0.7, np.float32)

    def number(self, value):
        return self.constant(value, np.float32)

    def length(self, axis):
        return self.constant([axis.size]) if axis.size is not None else axis.length

    def shape(self, axes):
        if all(axis.size is not None for axis in axes):
            return self.constant([axis.size for axis in axes])
        return self.node("Concat", *map(self.length, axes), axis=0)

    def measured(self, name, position, key, size, rows):
        """An axis whose length is read off a tensor, as exporters do."""
        if size is not None:
            return Axis(key, size, None, rows)
        length = self.node("Gather", self.node("Shape", name), self.constant([position]))
        return Axis(key, None, length, rows)

    def reshape(self, x, axes):
        shape = self.shape(axes)
        if axes and self.rng.random() < 0.3:
            free = self.rng.randrange(len(axes))
            shape = self.shape([fixed(-1) if i == free else a for i, a in enumerate(axes)])
        return Value(self.node("Reshape", x, shape), tuple(axes))

    def positions(self, axis, place, rank):
        """0, 1, ... along one axis of a tensor of that rank."""
        limit = self.node("Squeeze", self.length(axis))
        counted = self.node("Range", self.constant(0), limit, self.constant(1))
        shape = [-1 if index == place else 1 for index in range(rank)]
        return self.node("Reshape", counted, self.constant(shape))

    def reduce(self, op, x, axes, keepdims=1):
        if op == "ReduceSum" or self.opset >= 18:
            return self.node(op, x, self.constant(axes), keepdims=keepdims)
        return self.node(op, x, axes=axes, keepdims=keepdims)

    def input(self, name, dims):
        self.inputs.append(value_info(name, np.float32, dims))

    def model(self, outputs, listed=None):
        """`listed` is also returned in a sequence."""
        infos = [value_info(self.node("Identity", x), np.float32) for x in outputs]
        if listed:
            items = self.node("SequenceConstruct", listed, self.node("Neg", listed))
            infos.append(helper.make_tensor_sequence_value_info(items, 1, None))
        return from_nodes(self.nodes, self.inputs, infos, self.constants, opset=self.opset)


def replaced(axes, position, *new):
    return (*axes[:position], *new, *axes[position + 1 :])
