"""What only ONNX Runtime knows: whether a model is valid, and the types of its own operators."""

from dataclasses import replace

import onnx
import onnxruntime
from onnx import ModelProto, NodeProto, TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from ..errors import CompileError
from ..ir.attributes import model_of
from ..ir.fold import quiet_options
from ..ir.graph import Type
from ..ir.infer import describe_type
from ..ir.protos import all_nodes, captures
from ..ir.source import Source
from ..limits import MAX_VALIDATED_NODES
from ..program import Program

_UNKNOWN_OPERATOR = ("is not a registered function/op", "No Op registered")
_DTYPES = {f"tensor({name.lower()})": dtype for name, dtype in TensorProto.DataType.items()}


def has_kernel(source: Source, domain: str, name: str) -> bool:
    """A node with no inputs fails to load either way, but for a different reason."""
    model = model_of(helper.make_node(name, [], ["y"], domain=domain), source.opsets)
    try:
        source.open(model.SerializeToString(), to_run=False)
    except Exception as error:
        return name in str(error) and not any(t in str(error) for t in _UNKNOWN_OPERATOR)
    return True


def ask_runtime(program: Program) -> Program:
    """Refuse an invalid model, and type the outputs of operators that ONNX has no schema for."""
    types = _foreign_types(program.source)
    return replace(program, source=replace(program.source, foreign_types=types))


def _foreign_types(source: Source) -> dict[str, Type]:
    opsets = source.opsets

    def foreign(node: NodeProto) -> bool:
        return not onnx.defs.has(node.op_type, opsets.get(node.domain, 0), node.domain)

    _check_defined(source)
    outer = [node for node in source.nodes if any(map(foreign, all_nodes([node])))]
    names = [name for node in outer for name in node.output if name]
    if not names and len(source.nodes) > MAX_VALIDATED_NODES:
        return {}
    model = source.without_large_weights()
    stated = {v.name: describe_type(v.type) for v in (*model.graph.value_info, *model.graph.output)}
    wanted = dict.fromkeys([*names, *(output.name for output in model.graph.output)])
    del model.graph.value_info[:], model.graph.output[:], model.graph.node[:]
    model.graph.node.extend(source.nodes)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, wanted))
    found = _output_types(source, model, bool(names))
    types = {}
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


def _output_types(source: Source, model: ModelProto, foreign: bool) -> dict[str, Type]:
    data = model.SerializeToString()
    try:
        if foreign:
            session = source.open(data, to_run=False)
        else:
            session = onnxruntime.InferenceSession(data, quiet_options(), ["CPUExecutionProvider"])
    except NoKernel:  # it is valid, and another provider may run it
        return {}
    except Exception as error:
        advice = "Check that it is valid, or upgrade ONNX Runtime if the model is newer."
        if any(text in str(error) for text in _UNKNOWN_OPERATOR):
            advice = "If it uses operators of your own, name their library with --custom-ops."
        raise CompileError(
            f"ONNX Runtime {onnxruntime.__version__} cannot load the model: "
            f"{str(error).strip()}\n{advice}"
        ) from error
    return {
        output.name: Type(
            _DTYPES.get(output.type, 0),
            tuple(dim if isinstance(dim, int) else None for dim in output.shape),
        )
        for output in session.get_outputs()
    }
