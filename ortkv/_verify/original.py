"""The oracle: the original graph in ONNX Runtime."""

import mmap
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from google.protobuf.message import DecodeError
from onnx import TensorProto
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from ortkv._bundle.emulate import emulated
from ortkv._errors import Error, is_out_of_memory, listing
from ortkv._runtime.ort.arrays import to_numpy, to_ortvalue
from ortkv._runtime.ort.options import FATAL_ONLY, brief
from ortkv._verify.noise import add_noise
from ortkv._verify.overflow import OVERFLOWS, count_overflows
from ortkv._verify.row_blocks import in_row_blocks
from ortkv_format.loops import Loop
from ortkv_format.manifest import Manifest

Model = str | os.PathLike[str] | bytes | onnx.ModelProto
Rewrite = Callable[[onnx.ModelProto, dict[str, onnx.TypeProto.Tensor]], int]
Activity = Literal["loading", "running"]

LONG_AXIS = 4096
NO_KERNEL = "NOT_IMPLEMENTED"
_UNFUSED = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
_ONLY_MOVE = ("Cast", "CastLike", "Gather", "Identity", "Reshape", "Transpose")
_TAKE_ANGLES = ("Sin", "Cos", "RotaryEmbedding")
_COMPARE = ("Sub", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_SUMS, _MEASURE = ("CumSum", "ReduceSum", "ReduceMax"), ("Shape", "Size")
_HALF = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


class RejectedError(Error):
    """The original graph fails on these inputs."""


class UnloadableError(Error):
    """ONNX Runtime cannot load the original graph."""


class Original:
    """A bfloat16 graph that `providers` cannot load runs in float32, rounded node by node.

    `spare` is the provider for any other that they lack a kernel for.
    `watch` gives the context of each load and run.
    With a `loop` of its own, it runs as a first call, and hides that loop's inputs and outputs.
    """

    def __init__(
        self,
        model: Model,
        custom_ops: Sequence[str | os.PathLike[str]] = (),
        options: onnxruntime.SessionOptions | None = None,
        providers: Sequence[str] = ("CPUExecutionProvider",),
        threads: int | None = None,
        *,
        spare: str | None = None,
        watch: Callable[[Activity], AbstractContextManager[Any]] = nullcontext,
        loop: Loop | None = None,
    ) -> None:
        self._model = model
        self._path = None if isinstance(model, bytes | onnx.ModelProto) else Path(model)
        self._custom_ops, self._options, self._providers = custom_ops, options, providers
        self._threads, self._spare, self._watch = threads or 0, spare, watch
        self._mapped: list[mmap.mmap] = []
        self.ran_in_row_blocks = False
        if self._path is not None and not self._path.is_file():
            raise Error(f"{self._path} is not a file. Name the original model's .onnx file.")
        graph = self._load().graph
        defaults = {
            t.name for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer))
        }
        self.inputs = [value.name for value in graph.input if value.name not in defaults]
        self.outputs = [value.name for value in graph.output]
        self.loop = loop if loop and loop.outputs <= {*self.outputs} else None
        if self.loop:
            self.inputs = [name for name in self.inputs if name not in self.loop.inputs]
            self.outputs = [name for name in self.outputs if name not in self.loop.outputs]
        self.positions = _position_inputs(graph, self.inputs)
        casts = (a.i for node in graph.node if node.op_type == "Cast" for a in node.attribute)
        ends = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
        self._is_beyond_numpy = any(kind >= TensorProto.BFLOAT16 for kind in ends)
        read = {name for n in graph.node if n.op_type not in _ONLY_MOVE for name in n.input}
        weights = (tensor.data_type for tensor in graph.initializer if tensor.name in read)
        kinds = {*casts, *ends, *weights}
        self.computes_in_half = not kinds.isdisjoint(_HALF)
        self._has_bfloat16 = TensorProto.BFLOAT16 in kinds

    def require_names_of(self, manifest: Manifest) -> None:
        inputs = [e.name for e in manifest.inputs if not e.optional or e.name in self.inputs]
        for kind, ours, theirs in (
            ("inputs", inputs, self.inputs),
            ("outputs", [output.name for output in manifest.outputs], self.outputs),
        ):
            if set(ours) != set(theirs):
                raise Error(
                    f"The bundle's {kind} are {listing(ours)}, and the model's are "
                    f"{listing(theirs)}. Name the model that the bundle was compiled from."
                )

    @cached_property
    def session(self) -> InferenceSession:
        """The graph as it is."""
        with self._watch("loading"):
            if self._path is None:
                return self._open(self._load().SerializeToString())
            with suppress(Error):
                return self._open(str(self._path))
            # ONNX Runtime refuses some symlinked weights that it accepts from memory.
            return self._open_with_weights(self._load())

    def run(self, feeds: Mapping[str, np.ndarray]) -> dict[str, Any]:
        blocked = self._in_row_blocks if _is_long(feeds) else None
        self.ran_in_row_blocks |= blocked is not None
        return self._run(blocked or self.session, feeds)

    def run_as_it_is(self, feeds: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return self._run(self.session, feeds)

    def run_in_loop(self, feeds: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """With the loop's outputs too. `feeds` have its inputs, unless this is the first call."""
        assert self.loop is not None
        return self._run(self.session, feeds, [*self.outputs, *self.loop.outputs])

    def run_unfused(self, feeds: Mapping[str, np.ndarray]) -> dict[str, Any] | None:
        """Results with ONNX Runtime's optimisations off, some of which are wrong for odd graphs."""
        session = self._rewritten(lambda *_: 1, *[in_row_blocks] * _is_long(feeds), fused=False)
        with suppress(RejectedError):
            return self._run(session, feeds) if session else None
        return None

    def overflows(self, feeds: Mapping[str, np.ndarray]) -> bool:
        session = self._rewritten(count_overflows, fused=False)
        with suppress(RejectedError):
            return bool(session and self._run(session, feeds, [OVERFLOWS])[OVERFLOWS])
        return False

    def run_with_noise(
        self, feeds: Mapping[str, np.ndarray], runs: int, precision: str | None = None
    ) -> Iterator[dict[str, Any]]:
        """Results under last-bit noise; none if the graph neither rounds nor chooses."""
        noisy = partial(add_noise, precision=precision)
        session = self._rewritten(noisy, *[in_row_blocks] * _is_long(feeds))
        for _ in range(runs if session else 0):
            with suppress(RejectedError):
                yield self._run(session, feeds)

    @cached_property
    def _in_row_blocks(self) -> InferenceSession | None:
        return self._rewritten(in_row_blocks)

    def _run(
        self, session: Any, feeds: Mapping[str, np.ndarray], outputs: list[str] | None = None
    ) -> dict[str, Any]:
        if self.loop:
            feeds = {**self.loop.first_state(feeds), **feeds}
        with self._watch("running"):
            return self._run_unwatched(session, feeds, outputs or self.outputs)

    def _run_unwatched(
        self, session: Any, feeds: Mapping[str, np.ndarray], outputs: list[str]
    ) -> dict[str, Any]:
        quiet = onnxruntime.RunOptions()
        quiet.log_severity_level = FATAL_ONLY
        try:
            if self._is_beyond_numpy:
                values = {name: to_ortvalue(np.array(a, order="C")) for name, a in feeds.items()}
                results = map(to_numpy, session.run_with_ort_values(outputs, values, quiet))
            else:
                results = session.run(outputs, feeds, quiet)
            return dict(zip(outputs, results, strict=True))
        except Exception as error:
            if is_out_of_memory(error):
                raise MemoryError from error
            raise RejectedError(brief(error)) from error

    def _load(self) -> onnx.ModelProto:
        """A copy that may be changed, without its external weights."""
        model = onnx.ModelProto()
        if isinstance(self._model, onnx.ModelProto):
            model.CopyFrom(self._model)
            return model
        content = self._model if isinstance(self._model, bytes) else Path(self._model).read_bytes()
        with suppress(DecodeError):
            model.ParseFromString(content)
            if model.graph.output:
                return model
        raise Error(f"{self._path or 'The model'} is not an ONNX model, or is cut short.")

    def _rewritten(
        self, needed: Rewrite, *more: Rewrite, fused: bool = True
    ) -> InferenceSession | None:
        with self._watch("loading"), suppress(UnloadableError):
            model = self._load()
            if model.functions:
                model = onnx.inliner.inline_local_functions(model)
            types = _tensor_types(model)
            if needed(model, types):
                for rewrite in more:
                    rewrite(model, types)
                return self._open_with_weights(model, fused)
        return None

    def _open_with_weights(self, model: onnx.ModelProto, fused: bool = True) -> InferenceSession:
        entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
        files = sorted({entry.value for entry in entries if entry.key == "location"})
        return self._open(model.SerializeToString(), files if self._path else [], fused)

    def _open(
        self,
        model: str | bytes,
        files: Sequence[str] = (),
        fused: bool = True,
        is_emulated: bool = False,
    ) -> InferenceSession:
        # The caller's options cannot be copied, and weights added to them would stay there.
        options = self._options if self._options and not files else self._new_options()
        level = options.graph_optimization_level
        try:
            if not fused:
                options.graph_optimization_level = _UNFUSED
            if files:
                weights = [self._map(file) for file in files]
                sizes = [len(buffer) for buffer in weights]
                options.add_external_initializers_from_files_in_memory(files, weights, sizes)
            return InferenceSession(model, options, self._providers)
        except Exception as error:
            if is_out_of_memory(error):
                raise MemoryError from error
            if NO_KERNEL in str(error) and self._has_bfloat16 and not is_emulated:
                if isinstance(model, bytes):
                    rounding = emulated(onnx.load_from_string(model)).SerializeToString()
                    return self._open(rounding, files, fused, is_emulated=True)
            elif self._spare and self._spare not in self._providers and NO_KERNEL in str(error):
                self._providers = [self._spare]
                return self._open(model, files, fused, is_emulated)
            raise UnloadableError(
                f"ONNX Runtime cannot load {self._path or 'the original model'}: {brief(error)}"
            ) from error
        finally:
            options.graph_optimization_level = level

    def _new_options(self) -> onnxruntime.SessionOptions:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        options.intra_op_num_threads = self._threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        for library in self._custom_ops:
            options.register_custom_ops_library(os.fspath(library))
        return options

    def _map(self, location: str) -> mmap.mmap:
        assert self._path is not None
        path = self._path.parent / location
        folders = (self._path.parent.resolve(), self._path.resolve().parent)
        if not any(path.resolve().is_relative_to(folder) for folder in folders):
            raise ValueError(f"its weights {location!r} lie outside the model's folder")
        with path.open("rb") as file:
            self._mapped.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return self._mapped[-1]


def _position_inputs(graph: onnx.GraphProto, inputs: Sequence[str]) -> set[str]:
    """The inputs that the graph turns into angles, compares, or looks up in a cut table."""
    sources = {name: {name} for name in inputs}  # The inputs whose values reach each tensor.
    found: set[str] = set()
    nodes = list(_with_branches(graph))
    sliced = {node.output[0] for node in nodes if node.op_type == "Slice"}
    for node in nodes:
        operands = [sources.get(name, set()) for name in node.input]
        reached = set().union(*operands)
        if node.op_type in _TAKE_ANGLES:
            found.update(*(names for names in operands if len(names) == 1))
        elif node.op_type == "Gather" and node.input[0] in sliced and len(operands[1]) == 1:
            found |= operands[1]
        elif node.op_type in _COMPARE and len(reached) == 1 and all(operands):
            found |= reached
        if reached and node.op_type in _SUMS:  # A mask's sums may be positions, but it is not.
            reached.add(node.output[0])
        sources |= dict.fromkeys(node.output, set() if node.op_type in _MEASURE else reached)
    return found & set(inputs)


def _with_branches(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        for branch in node.attribute if node.op_type == "If" else ():
            yield from _with_branches(branch.g)
        yield node


def _is_long(feeds: Mapping[str, np.ndarray]) -> bool:
    return any(length >= LONG_AXIS for array in feeds.values() for length in _shape(array))


def _shape(value: Any) -> tuple[int, ...]:
    return value.shape if isinstance(value, np.ndarray) else ()


def _tensor_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto.Tensor]:
    with suppress(Exception):  # What inference cannot do is left unknown.
        model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    types = {v.name: v.type.tensor_type for v in (*graph.input, *graph.value_info, *graph.output)}
    for tensor in graph.initializer:
        proto = onnx.helper.make_tensor_type_proto(tensor.data_type, list(tensor.dims))
        types[tensor.name] = proto.tensor_type
    return {name: known for name, known in types.items() if known.elem_type}
