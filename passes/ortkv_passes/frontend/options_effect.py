"""What session options make of a model, so that stored bundles can be told apart."""

import hashlib
import os
from typing import NamedTuple

import onnxruntime
from onnx import ModelProto

from ..ir.source import Source
from .ask_runtime import has_kernel
from .model_file import read_model
from .session_options import apply_options
from .walk import model_nodes


class Effect(NamedTuple):
    changes_model: bool
    """They supply weights or fix lengths."""
    needs_libraries: bool
    """A library that is registered on them has a kernel for one of the model's nodes."""
    digest: str | None
    """Equal where the compiler reads the same model. None if the options change nothing."""


def options_effect(
    model: str | os.PathLike[str] | bytes | ModelProto, options: onnxruntime.SessionOptions
) -> Effect:
    proto, path = read_model(model)
    declared = [value.SerializeToString() for value in proto.graph.input]
    _, general, weights = apply_options(proto, path, options)
    inputs = [value.SerializeToString() for value in proto.graph.input]
    operators = {(n.domain, n.op_type) for n in model_nodes(proto) if n.domain not in ("", "ortkv")}
    theirs, plain = Source(proto, {}, (), options), Source(proto, {})
    kernels = [op for op in sorted(operators) if has_kernel(theirs, *op) > has_kernel(plain, *op)]
    changes = bool(weights) or inputs != declared or not general
    state = hashlib.sha256(repr((inputs, kernels)).encode())
    for name, weight in sorted(weights.items()):
        state.update(repr((name, weight.dtype, weight.shape)).encode())
        state.update(weight.data.data)
    return Effect(changes, bool(kernels), state.hexdigest() if changes or kernels else None)
