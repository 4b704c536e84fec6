"""Walking ONNX protos: subgraphs, captured names and node order."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from onnx import GraphProto, ModelProto, NodeProto

from ..errors import CompileError
from ..limits import MAX_NESTING


def op_name(node: NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}::{node.op_type}"


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Iterable[NodeProto], depth: int = 0) -> Iterator[NodeProto]:
    """The nodes, and those of their subgraphs."""
    if depth > MAX_NESTING:
        raise CompileError(
            f"Subgraphs are nested more than {MAX_NESTING} deep, which is the limit."
        )
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node, depth + 1)


def defined_names(graph: GraphProto) -> list[str]:
    given = [value.name for value in (*graph.input, *graph.initializer)]
    given += [sparse.values.name for sparse in graph.sparse_initializer]
    return given + [name for node in graph.node for name in node.output if name]


def check_names(model: ModelProto) -> None:
    """Protobuf hands over text that is not UTF-8 as bytes. Only a node's label can be mended."""
    names: list[str | bytes] = [opset.domain for opset in model.opset_import]
    for value in (*model.graph.input, *model.graph.output):
        names += [value.name, *(dim.dim_param for dim in value.type.tensor_type.shape.dim)]
    names += [tensor.name for tensor in model.graph.initializer]
    for node in all_nodes([*model.graph.node, *(node for f in model.functions for node in f.node)]):
        if isinstance(label := node.name, bytes):
            node.name = label.decode(errors="backslashreplace")
        names += [node.op_type, node.domain, *node.input, *node.output]
        names += [attribute.name for attribute in node.attribute]
    if wrong := next((name for name in names if isinstance(name, bytes)), None):
        raise CompileError(f"The model is damaged: the name {wrong!r} is not UTF-8 text.")
    made = [name for node in model.graph.node for name in node.output if name]
    given = {value.name for value in (*model.graph.input, *model.graph.initializer)}
    for name, count in Counter([*given, *made]).items():
        if count > 1:
            raise CompileError(f"The graph is damaged: the value {name!r} is defined twice.")


def captures(node: NodeProto) -> list[str]:
    """The outer values that a node's subgraphs read. They count as its inputs."""
    found: dict[str, None] = {}
    for graph in subgraphs(node):
        own = set(defined_names(graph))
        read = [name for inner in graph.node for name in (*inner.input, *captures(inner))]
        read += [output.name for output in graph.output]
        found.update({name: None for name in read if name and name not in own})
    return list(found)


def live_nodes(graph: GraphProto) -> list[NodeProto]:
    """The nodes that the outputs need, sorted, and otherwise in the file's order."""
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    sources: dict[int, set[int]] = {}
    pending = [makers[output.name] for output in graph.output if output.name in makers]
    while pending:
        if (index := pending.pop()) not in sources:
            names = (*nodes[index].input, *captures(nodes[index]))
            sources[index] = {makers[name] for name in names if name in makers}
            pending += sources[index]
    readers = defaultdict(list)
    for index, needed in sources.items():
        for source in needed:
            readers[source].append(index)
    ready, order = sorted(index for index, needed in sources.items() if not needed), []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for reader in readers[index]:
            sources[reader].remove(index)
            if not sources[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(sources):
        stuck = nodes[min(index for index, needed in sources.items() if needed)]
        raise CompileError(f"The graph has a cycle at node {stuck.name or stuck.output[0]!r}.")
    return order


def names_read(graph: GraphProto) -> Iterator[str]:
    """Every name that the graph or its subgraphs read or return."""
    yield from (output.name for output in graph.output)
    for node in graph.node:
        yield from node.input
        for inner in subgraphs(node):
            yield from names_read(inner)
