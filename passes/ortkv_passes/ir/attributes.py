"""Attributes as hashable Python values, and back into ONNX's nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, helper

_SCALARS = (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING)
_LISTS = (AttributeProto.INTS, AttributeProto.FLOATS, AttributeProto.STRINGS)


class Note(StrEnum):
    """Attributes that the compiler adds to a node for itself. They are not written."""

    CAPTURES = "ortkv captures"  # the outer names that its subgraphs read, as its last operands
    BODY = "ortkv body"  # a Scan's, as the compiler reads it
    UNUSED = "ortkv unused"  # the positions of outputs that have no name
    DRAW = "ortkv draw"  # tells one random node from another that looks the same
    TYPES = "ortkv types"  # what the runtime says of an operator that ONNX does not know


@dataclass(frozen=True)
class Verbatim:
    """A serialised attribute that no rule reads: a graph, a tensor or an empty list."""

    data: bytes


def from_proto(attribute: AttributeProto) -> Any:
    if attribute.type in _SCALARS:
        return helper.get_attribute_value(attribute)
    if attribute.type in _LISTS and (values := helper.get_attribute_value(attribute)):
        return tuple(values)
    return Verbatim(attribute.SerializeToString(deterministic=True))


def to_protos(attrs: dict[str, Any]) -> list[AttributeProto]:
    return [
        AttributeProto.FromString(value.data)
        if isinstance(value, Verbatim)
        else helper.make_attribute(name, value)
        for name, value in sorted(attrs.items())
        if not isinstance(name, Note)
    ]


def split_op(op: str) -> tuple[str, str]:
    """The domain and the operator's own name."""
    domain, _, name = op.rpartition("::")
    return domain, name


def node_proto(
    op: str, inputs: Sequence[str], outputs: Sequence[str], attrs: dict[str, Any]
) -> NodeProto:
    domain, name = split_op(op)
    proto = helper.make_node(name, inputs, outputs, domain=domain or None)
    proto.attribute.extend(to_protos(attrs))
    return proto


def model_of(node: NodeProto, opsets: Mapping[str, int], **parts: Any) -> ModelProto:
    """A model of one node, to ask ONNX or its runtime about. `parts` are more of its graph."""
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    graph = GraphProto(name="node", node=[node], output=outputs, **parts)
    imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)
