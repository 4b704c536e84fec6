"""Takes a model's own loop out, which leaves a model of whole sequences with no cache."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper, numpy_helper

from ortkv_format.loops import Loop, Past

from ..frontend.walk import all_graphs
from ..ir.names import Names
from ..ir.protos import defined_names
from ..ir.source import Source
from ..ir.weights import Weight


def opened(source: Source, loop: Loop) -> Source:
    """The first call only: each past is empty or zero, and no present is returned."""
    source = with_constants(source, loop.switched(later=False))
    model = copy.deepcopy(source.proto)
    graph, pasts = model.graph, {past.name for past in loop.pasts}
    names = Names([*source.weights, *(n for g in all_graphs(graph) for n in defined_names(g))])
    weights = {name: w for name, w in source.weights.items() if name not in pasts}
    nodes = [node for past in loop.pasts for node in _empty(past, names, weights)]
    nodes += graph.node
    inputs = [value for value in graph.input if value.name not in loop.inputs]
    outputs = [value for value in graph.output if value.name not in loop.outputs]
    _batch_together([value for value in inputs if value.name in loop.growing], loop)
    del graph.node[:], graph.input[:], graph.output[:]
    graph.node.extend(nodes)
    graph.input.extend(inputs)
    graph.output.extend(outputs)
    return replace(source, proto=model, weights=weights, given=None)


def with_constants(source: Source, values: Mapping[str, np.ndarray]) -> Source:
    """With these inputs made weights."""
    if not values:
        return source
    model = copy.deepcopy(source.proto)
    inputs = [value for value in model.graph.input if value.name not in values]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    weights = source.weights | {name: Weight.of(value) for name, value in values.items()}
    return replace(source, proto=model, weights=weights)


def _batch_together(inputs: list[ValueInfoProto], loop: Loop) -> None:
    """Give free first axes one label. Dynamo's differ, and a mask that is looked up ties none."""
    firsts = [v.type.tensor_type.shape.dim[0] for v in inputs if loop.growing[v.name] > 0]
    free = [dim for dim in firsts if not dim.HasField("dim_value")]
    for dim in free:
        dim.dim_param = free[0].dim_param or "batch"


def _empty(past: Past, names: Names, weights: dict[str, Weight]) -> list[NodeProto]:
    nodes: list[NodeProto] = []

    def stored(value: int) -> str:
        weights[name := names.numbered("length")] = Weight.of(np.array([value]))
        return name

    def add(op: str, *inputs: str, **attrs: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [names.numbered("length")], **attrs))
        return nodes[-1].output[0]

    lengths = [stored(extent.factor) for extent in past.empty]
    for axis, extent in enumerate(past.empty):
        if extent.of:
            length = add("Gather", add("Shape", extent.of.input), stored(extent.of.axis))
            lengths[axis] = add("Mul", length, lengths[axis])
    shape, zero = add("Concat", *lengths, axis=0), numpy_helper.from_array(np.zeros(1, past.dtype))
    return [*nodes, helper.make_node("ConstantOfShape", [shape], [past.name], value=zero)]
