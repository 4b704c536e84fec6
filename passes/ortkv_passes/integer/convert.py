"""Rewrites a compiled bundle's graphs to use the integer kernels.

It works on the ONNX files, after the pipeline, so that the precision can be chosen for a bundle
that exists already, by running it. The cache's tensors do not change.
"""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import FunctionProto, GraphProto, NodeProto, TensorProto, helper, numpy_helper

from ..emit.weights_file import WeightsFile
from ..ir.names import Names
from ..ir.protos import all_nodes, defined_names, live_nodes, names_read
from ..ir.weights import Weight
from ..ops.functions import with_overloads
from .linear import integer_linear
from .operators import CompiledGraph, Operator, find_operators
from .weights import rounded_weights

LEVELS = "ortkv.levels"
"""A switchable graph's input. Entry i is 0 for float32, or n for operator i's nth precision."""


def convert_graphs(paths: Mapping[str, Path], choice: Mapping[str, str]) -> dict[str, str]:
    """Give the operators that `choice` names those precisions. Returns what could be done.

    Linear(x, w)  ->  IntegerLinear(x, w in integers, its scales)
    """
    editor, done = _Editor(paths), {}
    for name, precision in choice.items():
        if nodes := editor.converted(operator := editor.operators[name], precision):
            done[name] = precision
            for (_, node), new in zip(operator.nodes, nodes, strict=True):
                node.CopyFrom(new)
    editor.save()
    return done


def switch_graphs(paths: Mapping[str, Path], options: Mapping[str, Sequence[str]]) -> None:
    """Let the input `LEVELS` choose among each operator's `options`, so that a trial is one run.

    Linear(x, w)  ->  If(levels[i] == 1, IntegerLinear(x, ...), Linear(x, w))

    The node that computes is named by `level_name`, for a profile to show.
    """
    editor = _Editor(paths)
    for index, (name, precisions) in enumerate(options.items()):
        operator = editor.operators[name]
        forms = [[node for _, node in operator.nodes]]
        forms += [editor.converted(operator, precision) or forms[0] for precision in precisions]
        for (graph, node), *levels in zip(operator.nodes, *forms, strict=True):
            node.CopyFrom(editor.switch(graph, index, levels))
    for graph in editor.graphs.values():
        levels = helper.make_tensor_value_info(LEVELS, TensorProto.INT64, [len(options)])
        graph.model.graph.input.append(levels)
    editor.save()


def level_name(index: int, level: int) -> str:
    return f"level {level} of {index}:"


class _Editor:
    def __init__(self, paths: Mapping[str, Path]) -> None:
        self._paths, self._file = paths, WeightsFile(paths["query"].parent)
        self.graphs = {name: CompiledGraph(path) for name, path in paths.items()}
        self.operators = find_operators(self.graphs)
        bodies = [graph.model.graph for graph in self.graphs.values()]
        self._names = Names([n for g in bodies for n in (*defined_names(g), *names_read(g))])

    def converted(self, operator: Operator, precision: str) -> list[NodeProto] | None:
        """The operator's nodes in that precision. None if its weights cannot be rounded."""
        if operator.is_attention:
            return [_integer_attention(graph, node, precision) for graph, node in operator.nodes]
        if (arrays := rounded_weights(operator.weights, precision)) is None:
            return None
        stored = [self._file.tensor(self._names.numbered("rounded"), Weight.of(a)) for a in arrays]
        for graph in dict.fromkeys(graph for graph, _ in operator.nodes):
            graph.model.graph.initializer.extend(stored)
        nodes, names = [], [tensor.name for tensor in stored]
        for graph, node in operator.nodes:
            opset = next(o.version for o in graph.model.opset_import if not o.domain)
            new, body = integer_linear(node, operator.weights.shape, precision, names, opset)
            _add_function(graph, body)
            nodes.append(new)
        return nodes

    def switch(self, graph: CompiledGraph, index: int, levels: Sequence[NodeProto]) -> NodeProto:
        """An If that runs one of these forms of a node. `save` sorts the nodes that it adds."""
        outer, name = graph.model.graph, self._names.numbered

        def add(op: str, x: str, number: int) -> str:
            value = np.array(number, np.int64)
            outer.initializer.append(numpy_helper.from_array(value, name("number")))
            outer.node.append(helper.make_node(op, [x, outer.initializer[-1].name], [name(op)]))
            return outer.node[-1].output[0]

        def branch(node: NodeProto, label: str = "") -> GraphProto:
            node = copy.deepcopy(node)
            node.output[0], node.name = name("switched"), name(label or "switch")
            result = helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None)
            return helper.make_graph([node], node.name, [], [result])

        chosen, others = add("Gather", LEVELS, index), branch(levels[0], level_name(index, 0))
        for level, node in enumerate(levels[1:], 1):
            forms = {"then_branch": branch(node, level_name(index, level)), "else_branch": others}
            choice = helper.make_node("If", [add("Equal", chosen, level)], node.output, **forms)
            others = branch(choice)
        return choice

    def save(self) -> None:
        for name, graph in self.graphs.items():
            model, body = graph.model, graph.model.graph
            _keep(body.node, live_nodes(body))
            read, made = {*names_read(body), *graph.inputs}, set(defined_names(body))
            _keep(body.initializer, [tensor for tensor in body.initializer if tensor.name in read])
            _keep(body.value_info, [value for value in body.value_info if value.name in made])
            called = {(node.op_type, node.overload) for node in all_nodes(body.node)}
            # An overload that stands in for old runtimes comes last, and is made again.
            used = {(f.name, f.overload): f for f in reversed(model.functions)}
            _keep(model.functions, [f for key, f in reversed(used.items()) if key in called])
            data = with_overloads(model).SerializeToString(deterministic=True)
            self._paths[name].write_bytes(data)


def _integer_attention(graph: CompiledGraph, node: NodeProto, precision: str) -> NodeProto:
    """Its function is the float32 one."""
    functions = graph.model.functions
    body = next(f for f in functions if (f.name, f.overload) == (node.op_type, node.overload))
    body, node = copy.deepcopy(body), copy.deepcopy(node)
    body.name = node.op_type = "IntegerAttention"
    body.attribute.append("bits")
    node.attribute.append(helper.make_attribute("bits", np.iinfo(precision).bits))
    _add_function(graph, body)
    return node


def _add_function(graph: CompiledGraph, body: FunctionProto) -> None:
    if all((f.name, f.overload) != (body.name, body.overload) for f in graph.model.functions):
        graph.model.functions.append(body)


def _keep(field: list, entries: Sequence[object]) -> None:
    kept = copy.deepcopy(list(entries))
    del field[:]
    field.extend(kept)
