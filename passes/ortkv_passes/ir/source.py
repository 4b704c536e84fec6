"""The model as it was given, with its weights set aside."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnxruntime
from onnx import ModelProto, NodeProto, helper
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from ortkv_format.borrow import borrowed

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
    given: Source | None = None  # before inlining or raising changed it

    @property
    def as_given(self) -> Source:
        return self.given or self

    def converted(self, proto: ModelProto) -> Source:
        """The same model in other nodes."""
        return replace(self, proto=proto, given=self.as_given)

    @cached_property
    def nodes(self) -> list[NodeProto]:
        return live_nodes(self.proto.graph)

    @property
    def opsets(self) -> dict[str, int]:
        return {opset.domain: opset.version for opset in self.proto.opset_import}

    @cached_property
    def optional_inputs(self) -> set[str]:
        """Those that a call may leave out: they have a default, or an optional type."""
        types = {value.name: value.type for value in self.proto.graph.input}
        return {n for n, t in types.items() if n in self.weights or t.HasField("optional_type")}

    def open(self, model: bytes | str, *, to_run: bool = True) -> InferenceSession:
        """A session that knows the user's own operators."""
        options = self.options
        if options is None:
            options = onnxruntime.SessionOptions()
            for library in self.custom_ops:
                options.register_custom_ops_library(os.fspath(library))
        return open_with(options, model, to_run=to_run)

    def without_large_weights(self, limit: int = INLINE_BYTES) -> ModelProto:
        """For tools that need types and shapes but no data: large weights become inputs."""
        model = ModelProto()
        model.CopyFrom(self.proto)
        inputs = {value.name for value in model.graph.input}
        for name, weight in self.weights.items():
            if weight.nbytes <= limit:
                model.graph.initializer.append(weight.inline(name))
            elif name not in inputs:
                model.graph.input.append(
                    helper.make_tensor_value_info(name, weight.dtype, weight.shape)
                )
        return model


def open_with(
    options: onnxruntime.SessionOptions, model: bytes | str, *, to_run: bool
) -> InferenceSession:
    """A session that logs nothing and writes no file: on the options' providers, or the CPU."""
    wanted = {"enable_profiling": False, "optimized_model_filepath": "", "log_severity_level": 4}
    if not to_run:
        unoptimised = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        wanted |= {"graph_optimization_level": unoptimised, "intra_op_num_threads": 1}
    with borrowed(options, wanted):
        providers = None if options.has_providers() else ["CPUExecutionProvider"]
        return InferenceSession(model, options, providers, enable_fallback=False)
