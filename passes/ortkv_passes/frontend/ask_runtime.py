"""What only ONNX Runtime knows: whether a model is valid, and the types of its own operators."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import onnx
import onnxruntime
from onnx import GraphProto, NodeProto, TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from ..errors import CompileError
from ..ir.attributes import model_of
from ..ir.graph import Type
from ..ir.infer import describe_type
from ..ir.protos import all_nodes, captures
from ..ir.source import Source
from ..ir.weights import INLINE_BYTES
from ..limits import MAX_VALIDATED_NODES
from ..program import Program

_UNKNOWN_OPERATOR = ("is not a registered function/op", "No Op registered")
_OLDEST_OPSET = 7
_MAX_LOADED_BYTES = 1 << 30  # a serialised model must stay under 2 GB
_DTYPES = {f"tensor({name.lower()})": dtype for name, dtype in TensorProto.DataType.items()}


def has_kernel(source: Source, domain: str, name: str) -> bool:
    """A node with no inputs fails to load either way, but for a different reason."""
    model = model_of(helper.make_node(name, [], ["y"], domain=domain), source.opsets)
    try:
        source.open(model.SerializeToString(), to_run=False)
    except Exception as error:
        return name in str(error) and not any(t in str(error) for t in _UNKNOWN_OPERATOR)
    return True


def newest_opset(domain: str, limit: int) -> int:
    """The last version of a domain, up to `limit`, that ONNX Runtime loads."""
    constant = helper.make_node("Constant", [], ["y"], value_int=0)
    for version in range(limit, 1, -1):
        model = model_of(constant, {"": 14, domain: version})
        with suppress(Exception):
            Source(model, {}).open(model.SerializeToString(), to_run=False)
            return version
    return 1


def ask_runtime(program: Program) -> Program:
    """Refuse an invalid model, and type the outputs of operators that ONNX has no schema for."""
    types = foreign_types(program.source)
    return replace(program, source=replace(program.source, foreign_types=types))


def require_old_kernels(source: Source) -> None:
    """Many operators have no kernel before opset 7, and so no meaning that could be kept."""
    if source.opsets[""] < _OLDEST_OPSET:
        try:
            _load(source, [])
        except NoKernel as error:
            raise _cannot_load(error, f"Export it at opset {_OLDEST_OPSET} or later.") from error


def foreign_types(source: Source) -> dict[str, Type]:
    opsets = source.opsets

    def foreign(node: NodeProto) -> bool:
        return not onnx.defs.has(node.op_type, opsets.get(node.domain, 0), node.domain)

    _check_defined(source)
    outer = [node for node in source.nodes if any(map(foreign, all_nodes([node])))]
    names = [name for node in outer for name in node.output if name]
    if not names and len(source.nodes) > MAX_VALIDATED_NODES:
        return {}
    graph = source.proto.graph
    stated = {v.name: describe_type(v.type) for v in (*graph.value_info, *graph.output)}
    found, types = _output_types(source, names), {}
    for name in names:
        dtype, shape, _ = stated.get(name, (0, None, b""))
        ranked = None if shape is None else (None,) * len(shape)  # believed for its rank only
        seen = found.get(name, Type(dtype, None))
        types[name] = Type(seen.dtype, seen.shape or ranked)
    return types


def _check_defined(source: Source) -> None:
    graph = source.proto.graph
    defined = {"", *source.weights, *(value.name for value in graph.input)}
    defined.update(name for node in source.nodes for name in node.output)
    read = [name for node in source.nodes for name in (*node.input, *captures(node))]
    for name in (*read, *(output.name for output in graph.output)):
        if name not in defined:
            raise CompileError(f"The graph is damaged: nothing defines the value {name!r}.")


def _output_types(source: Source, names: Sequence[str]) -> dict[str, Type]:
    try:
        session = _load(source, names)
    except NoKernel as error:  # it is valid, and another provider may run it
        _require_no_kernel_lost(source, error)
        return {}
    return {
        output.name: Type(
            _DTYPES.get(output.type, 0),
            tuple(dim if isinstance(dim, int) else None for dim in output.shape),
        )
        for output in session.get_outputs()
    }


def _require_no_kernel_lost(source: Source, lost: Exception) -> None:
    old, new = source.as_given.opsets[""], source.opsets[""]
    if old != new:
        with suppress(NoKernel):
            _load(source.as_given, [])
            raise CompileError(
                f"Cannot raise opset {old} to {new}: ONNX Runtime {onnxruntime.__version__} has a "
                f"kernel for the old operator only. {str(lost).strip()}"
            ) from lost


def _load(source: Source, names: Sequence[str]) -> onnxruntime.InferenceSession:
    """A session that also returns these values. Raises `NoKernel` or `CompileError`.

    The cheap try has no large weights and no declared types. Some kernels need a weight at load,
    and some operators cannot infer a type, so the second try has both.
    """
    small = sum(weight.nbytes for weight in source.weights.values()) <= _MAX_LOADED_BYTES
    for declared in (False, True):
        model = source.without_large_weights(
            _MAX_LOADED_BYTES if declared and small else INLINE_BYTES
        )
        _set_outputs(model.graph, source.nodes, names, declared=declared)
        try:
            return source.open(model.SerializeToString(), to_run=False)
        except NoKernel:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class
            failure = error
    advice = "Check that it is valid, or upgrade ONNX Runtime if the model is newer."
    if any(text in str(failure) for text in _UNKNOWN_OPERATOR):
        advice = "If it uses operators of your own, name their library with --custom-ops."
    raise _cannot_load(failure, advice) from failure


def _set_outputs(
    graph: GraphProto, nodes: Sequence[NodeProto], names: Sequence[str], *, declared: bool
) -> None:
    """Keep these nodes, and return `names` too. Declared shapes are dropped: they go stale."""
    wanted = dict.fromkeys([*names, *(output.name for output in graph.output)])
    kinds = {v.name: v for v in (*graph.value_info, *graph.output) if declared}
    for value in (value for value in kinds.values() if value.type.HasField("tensor_type")):
        value.type.tensor_type.ClearField("shape")
    del graph.value_info[:], graph.output[:], graph.node[:]
    graph.node.extend(nodes)
    graph.output.extend(kinds.pop(n, helper.make_empty_tensor_value_info(n)) for n in wanted)
    graph.value_info.extend(kinds.values())


def _cannot_load(error: Exception, advice: str) -> CompileError:
    return CompileError(
        f"ONNX Runtime {onnxruntime.__version__} cannot load the model: "
        f"{str(error).strip()}\n{advice}"
    )
