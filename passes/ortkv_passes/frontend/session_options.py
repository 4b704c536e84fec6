"""Session options can supply weights and fix lengths. This writes those into the model.

They cannot be read from the options, so a graph with no nodes is loaded with them and asked.
"""

import ctypes
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from ..errors import CompileError
from ..ir.protos import names_read, op_name
from ..ir.source import open_with
from ..ir.weights import Weight
from .model_file import WeightReader
from .walk import all_graphs

_FOLDER = "session.model_external_initializers_file_folder_path"
_UNOPTIMISED = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
_OWN = "ortkv trial"
Tensors = Mapping[str, TensorProto]


def apply_options(
    model: ModelProto, path: Path | None, options: onnxruntime.SessionOptions
) -> tuple[WeightReader, bool, dict[str, Weight]]:
    """Returns the weights' reader, whether the options can load other graphs, and their weights."""
    tensors = list(_constants(model))
    external = {name: t for name, t in tensors if t.data_location == TensorProto.EXTERNAL}
    folder = _folder(options)
    reader = WeightReader(Path(folder, "model.onnx") if folder else path)
    general = not external or _loads(options, with_file=True)
    supplies = not general and not (folder and _loads(options, with_file=False))
    asked = external if supplies else {}
    try:
        lengths, values = _ask(options, model.graph.input, dict(tensors), asked, reader)
    except OSError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise CompileError(f"Cannot load weights with these session options: {error}") from error
    fed = {value.name for value in model.graph.input if model.ir_version >= 4}  # never folded
    optimised = options.graph_optimization_level != _UNOPTIMISED
    for value in model.graph.input:
        for dim, length in zip(
            value.type.tensor_type.shape.dim, lengths.get(value.name, ()), strict=False
        ):
            if isinstance(length, int):
                dim.dim_value = length
    for name, tensor in (pair for pair in tensors if pair[0] in values):
        if optimised and name not in asked and name not in fed:
            _require_equal(name, reader.read(tensor), values[name])
        tensor.CopyFrom(values[name].inline(tensor.name))
    return reader, general and not folder, values


def _constants(model: ModelProto) -> Iterator[tuple[str, TensorProto]]:
    """All that ONNX Runtime holds as an initializer, but for text, by name."""
    used = {*names_read(model.graph), *(value.name for value in model.graph.input)}
    for graph in all_graphs(model.graph):
        named = [(tensor.name, tensor) for tensor in graph.initializer]
        for node in (node for node in graph.node if op_name(node) == "Constant"):
            named += [(node.output[0], a.t) for a in node.attribute if a.HasField("t")]
        yield from ((n, t) for n, t in named if n in used and t.data_type != TensorProto.STRING)


def _folder(options: onnxruntime.SessionOptions) -> str:
    with suppress(RuntimeError):  # it is not set
        return str(options.get_session_config_entry(_FOLDER))
    return ""


def _copy_files(tensors: Tensors, reader: WeightReader, folder: str) -> None:
    """The options may supply only some weights. ONNX Runtime looks for the rest by the model."""
    for tensor in tensors.values():
        with suppress(CompileError):  # it has no file
            path = reader.read(tensor).path
            location = {entry.key: entry.value for entry in tensor.external_data}["location"]
            if path and not (copy := Path(folder, location)).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)


def _require_equal(name: str, stored: Weight, added: Weight) -> None:
    if stored.shape != added.shape or not np.array_equal(stored.data, added.data):
        raise CompileError(
            f"The session options add other values for {name!r} than the model holds. ONNX "
            "Runtime's optimiser reads the model's and its kernels read the added ones, so the "
            "result depends on what it folds. Store them in the model, or use ORT_DISABLE_ALL."
        )


def _open(
    options: onnxruntime.SessionOptions,
    folder: str,
    inputs: Sequence[ValueInfoProto],
    tensors: Sequence[TensorProto],
) -> onnxruntime.InferenceSession:
    """A session that returns these tensors. It lies in `folder`, so it finds no stray file."""
    outputs = [helper.make_empty_tensor_value_info(tensor.name) for tensor in tensors]
    graph = helper.make_graph([], "trial", inputs, outputs, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    (path := Path(folder, "trial.onnx")).write_bytes(model.SerializeToString())
    return open_with(options, str(path), to_run=False)


def _loads(options: onnxruntime.SessionOptions, *, with_file: bool) -> bool:
    """Whether the options accept a graph that has none of the model's weights."""
    tensor = TensorProto(name=_OWN, data_type=TensorProto.UINT8, dims=[int(with_file)])
    with tempfile.TemporaryDirectory(prefix="ortkv-options-") as folder:
        if with_file:
            Path(folder, _OWN).write_bytes(b"\0")
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=_OWN)
        try:
            _open(options, folder, [], [tensor])
        except Exception:
            return False
    return True


def _ask(
    options: onnxruntime.SessionOptions,
    inputs: Sequence[ValueInfoProto],
    tensors: Tensors,
    external: Tensors,
    reader: WeightReader,
) -> tuple[dict[str, Sequence[object]], dict[str, Weight]]:
    """The inputs' lengths, and the values of `external` and of all else that is replaced."""
    stubs = [TensorProto(name=_OWN, data_type=TensorProto.UINT8, dims=[0])]
    for name, tensor in tensors.items():
        stubs.append(TensorProto(data_type=tensor.data_type, dims=[0]))
        if name in external:
            stubs[-1].CopyFrom(external[name])
        stubs[-1].name = name
    with tempfile.TemporaryDirectory(prefix="ortkv-options-") as folder:
        _copy_files(external, reader, folder)
        session = _open(options, folder, [v for v in inputs if v.name not in tensors], stubs)
    binding = session.io_binding()  # `run` would ask for the inputs
    for stub in stubs:
        binding.bind_output(stub.name)
    session.run_with_iobinding(binding)
    values = {}
    for stub, value in zip(stubs, binding.get_outputs(), strict=True):
        if stub.name in external or value.shape() != [0]:
            data = (ctypes.c_char * value.tensor_size_in_bytes()).from_address(value.data_ptr())
            copied = np.frombuffer(data.raw, np.uint8)
            values[stub.name] = Weight(value.element_type(), tuple(value.shape()), copied)
    return {value.name: value.shape for value in session.get_inputs()}, values
