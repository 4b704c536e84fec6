"""Builds small ONNX models by hand: from ONNX's text syntax, or from nodes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.parser
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

DOMAIN_VERSIONS = {"com.microsoft": 1, "local": 1, "ai.onnx.ml": 3, "ortkv": 1}


def parse(
    text: str,
    weights: Mapping[str, ArrayLike] | None = None,
    *,
    stock: Mapping[str, ArrayLike] | None = None,
    opset: int = 20,
    ir: int = 10,
) -> onnx.ModelProto:
    """A model from a graph's text, which functions may follow. It imports the domains it names.

    All `weights` become initializers, and so do those of `stock` that the text names.

        parse("g (float[Q, 4] x) => (float[Q, 2] y) { y = MatMul(x, w) }", random_weights(w=(4, 2)))
    """
    opsets = {"": opset} | {name: v for name, v in DOMAIN_VERSIONS.items() if f"{name}." in text}
    imports = ", ".join(f'"{name}": {version}' for name, version in opsets.items())
    model = onnx.parser.parse_model(f"<ir_version: {ir}, opset_import: [{imports}]>\n{text}")
    words = set(re.findall(r"\w+", text)) if stock else set()
    named = {name: value for name, value in (stock or {}).items() if name in words}
    model.graph.initializer.extend(_tensors({**named, **(weights or {})}))
    return model


def random_weights(seed: int = 0, **shapes: Sequence[int]) -> dict[str, np.ndarray]:
    """Float32 arrays of scale `fan_in ** -0.5`, at which a wrong key moves the output."""
    rng = np.random.default_rng(seed)
    return {
        name: rng.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def value_info(
    name: str, dtype: DTypeLike | None, shape: Sequence[int | str | None] | None = None
) -> onnx.ValueInfoProto:
    """A graph's input or output. A `dtype` of None leaves the type to inference."""
    if dtype is None:
        return helper.make_empty_tensor_value_info(name)
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)


def from_nodes(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
    weights: Mapping[str, ArrayLike] | None = None,
    *,
    functions: Sequence[onnx.FunctionProto] = (),
    opset: int = 18,
) -> onnx.ModelProto:
    """A model of these nodes, which imports the domains that they use."""
    domains = sorted({node.domain for node in nodes} - {""})
    opsets = {"": opset} | {name: DOMAIN_VERSIONS[name] for name in domains}
    graph = helper.make_graph(nodes, "g", inputs, outputs, _tensors(weights or {}))
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, functions=functions, ir_version=10)


def node_model(
    op_type: str,
    feeds: Mapping[str, np.ndarray],
    outputs: Mapping[str, DTypeLike | None],
    functions: Sequence[onnx.FunctionProto] = (),
    *,
    domain: str = "ortkv",
    weights: Mapping[str, ArrayLike] | None = None,
    **attributes: Any,
) -> onnx.ModelProto:
    """A model of one node. It reads inputs named and typed like `feeds`, and then `weights`."""
    operands = [*feeds, *(weights or {})]
    return from_nodes(
        [helper.make_node(op_type, operands, list(outputs), domain=domain, **attributes)],
        [value_info(name, array.dtype) for name, array in feeds.items()],
        [value_info(name, dtype) for name, dtype in outputs.items()],
        weights,
        functions=functions,
    )


def _tensors(values: Mapping[str, ArrayLike]) -> Iterable[onnx.TensorProto]:
    """A Python float becomes float32."""
    for name, value in values.items():
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        yield numpy_helper.from_array(array, name)
