"""The model as it was given, with its weights set aside."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import onnxruntime
from onnx import ModelProto, NodeProto, helper

from .fold import quiet_options
from .graph import Type
from .protos import live_nodes
from .weights import INLINE_BYTES, Weight


@dataclass(frozen=True)
class Source:
    proto: ModelProto  # without its initializers, which are in `weights`
    weights: dict[str, Weight]
    custom_ops: Sequence[str] = ()
    options: onnxruntime.SessionOptions | None = None
    foreign_types: dict[str, Type] = field(default_factory=dict)

    @cached_property
    def nodes(self) -> list[NodeProto]:
        return live_nodes(self.proto.graph)

    @property
    def opsets(self) -> dict[str, int]:
        return {opset.domain: opset.version for opset in self.proto.opset_import}

    def open(self, model: bytes | str, *, to_run: bool = True) -> onnxruntime.InferenceSession:
        """A session that knows the user's own operators."""
        options = self.options
        if options is None:
            options = onnxruntime.SessionOptions() if to_run else quiet_options()
            options.log_severity_level = 4
            for library in self.custom_ops:
                options.register_custom_ops_library(os.fspath(library))
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def without_large_weights(self) -> ModelProto:
        """For tools that need types and shapes but no data: large weights become inputs."""
        model = ModelProto()
        model.CopyFrom(self.proto)
        inputs = {value.name for value in model.graph.input}
        for name, weight in self.weights.items():
            if weight.nbytes <= INLINE_BYTES:
                model.graph.initializer.append(weight.inline(name))
            elif name not in inputs:
                model.graph.input.append(
                    helper.make_tensor_value_info(name, weight.dtype, weight.shape)
                )
        return model
