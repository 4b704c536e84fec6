"""Sparse constants become dense ones, as they do when ONNX Runtime loads a model."""

import math

import numpy as np
from onnx import ModelProto, NodeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from ..errors import CompileError
from ..ir.protos import op_name, subgraphs
from .model_file import WeightReader
from .walk import model_nodes


def densify(model: ModelProto, reader: WeightReader) -> None:
    """Change the sparse initializers and Constants of the graph, its subgraphs and functions."""
    nodes = model_nodes(model)
    sparse = [s.values.name for s in model.graph.sparse_initializer]
    sparse += [n.output[0] for n in model.graph.node if _is_sparse_constant(n)]
    if returned := {output.name for output in model.graph.output}.intersection(sparse):
        raise CompileError(f"The output {min(returned)!r} is a sparse tensor, which has no cache.")
    for graph in (model.graph, *(inner for node in nodes for inner in subgraphs(node))):
        graph.initializer.extend(_dense(tensor, reader) for tensor in graph.sparse_initializer)
        del graph.sparse_initializer[:]
    for node in filter(_is_sparse_constant, nodes):
        tensor = _dense(node.attribute[0].sparse_tensor, reader)
        node.attribute[0].CopyFrom(helper.make_attribute("value", tensor))


def _is_sparse_constant(node: NodeProto) -> bool:
    return op_name(node) == "Constant" and any(a.HasField("sparse_tensor") for a in node.attribute)


def _dense(sparse: SparseTensorProto, reader: WeightReader) -> TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    is_text = sparse.values.data_type == TensorProto.STRING
    values = None if is_text else reader.read(sparse.values).value
    if values is None:
        raise CompileError(f"The sparse weight {name!r} holds text or packed numbers.")
    try:
        dense = np.zeros(math.prod(shape), values.dtype).reshape(shape)
        if values.size:
            places = np.asarray(reader.read(sparse.indices).value)
            if places.ndim == 1:  # counted through the whole tensor
                places = np.transpose(np.unravel_index(places, shape))
            dense.flat[np.ravel_multi_index(tuple(places.T), shape)] = values.reshape(len(places))
    except (MemoryError, TypeError, ValueError) as error:
        raise CompileError(f"The sparse weight {name!r} is damaged: {error}.") from error
    return numpy_helper.from_array(dense, name)
