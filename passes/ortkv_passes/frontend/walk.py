"""Every graph and every node of a model."""

from onnx import GraphProto, ModelProto, NodeProto

from ..ir.protos import all_nodes, subgraphs


def all_graphs(graph: GraphProto) -> list[GraphProto]:
    """The graph, and then its subgraphs at every depth."""
    return [graph, *(inner for node in all_nodes(graph.node) for inner in subgraphs(node))]


def model_nodes(model: ModelProto) -> list[NodeProto]:
    """Those of the graph, of the functions, and of their subgraphs."""
    return list(all_nodes([*model.graph.node, *(n for f in model.functions for n in f.node)]))
