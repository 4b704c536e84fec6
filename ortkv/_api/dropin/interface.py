"""What ONNX Runtime says about a model's inputs, outputs and metadata, kept as plain values."""

from dataclasses import dataclass, fields
from typing import Any

import onnxruntime as ort

Interface = dict[str, Any]
"""JSON values, from which the records below are made."""


@dataclass
class NodeArg:
    """As `onnxruntime.NodeArg`, which cannot be made without a session."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    """As `onnxruntime.ModelMetadata`."""

    custom_metadata_map: dict[str, str]
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str
    version: int


def describe(session: ort.InferenceSession) -> Interface:
    def copied(kind: type, value: object) -> dict[str, Any]:
        return {field.name: getattr(value, field.name) for field in fields(kind)}

    metadata = copied(ModelMetadata, session.get_modelmeta())
    metadata["custom_metadata_map"] = dict(sorted(metadata["custom_metadata_map"].items()))
    return {
        "inputs": [copied(NodeArg, value) for value in session.get_inputs()],
        "outputs": [copied(NodeArg, value) for value in session.get_outputs()],
        "initializers": [copied(NodeArg, v) for v in session.get_overridable_initializers()],
        "metadata": metadata,
    }
