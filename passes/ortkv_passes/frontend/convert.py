"""Inlining a model's functions and raising its opset, with the meanings that ONNX Runtime gives."""

import copy
from dataclasses import replace

import numpy as np
import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, helper

from ..errors import CompileError
from ..ir.protos import all_nodes
from ..ir.source import Source
from ..program import Program
from . import upgrades, upgrades_experimental  # noqa: F401  (they register themselves)
from .ask_runtime import foreign_types, require_old_kernels
from .raising import Raiser
from .walk import model_nodes

_FIRST_OPTIONALS = 15  # Identity, which copies one into the cache, takes them only from the next


def inline_functions(program: Program) -> Program:
    """Replace each call of one of the model's own functions by its body."""
    source = program.source
    if not source.proto.functions:
        return program
    try:
        model = _inline(source.without_large_weights())
    except Exception as error:  # ONNX's C++ raises several unrelated types
        raise CompileError(
            f"Cannot inline the model's functions: {error}. Export the model again."
        ) from error
    del model.graph.initializer[:], model.graph.input[:]
    model.graph.input.extend(source.proto.graph.input)
    return replace(program, source=source.converted(model))


def raise_opset(program: Program) -> Program:
    """Convert a model that is older than the target's opset."""
    source, target = program.source, program.target
    opset = target.preferred_opset(program) if target.preferred_opset else target.opset
    if source.opsets[""] == _FIRST_OPTIONALS and any(
        value.type.HasField("optional_type") for value in source.proto.graph.input
    ):
        opset = max(opset, _FIRST_OPTIONALS + 1)
    return replace(program, source=raised(source, opset))


def raised(source: Source, opset: int) -> Source:
    """The model at that opset, if it is older.

    ONNX's own converter is not used: it changes the results of several operators, differently
    from release to release, and stops at others that ONNX Runtime runs.
    """
    if (old := source.opsets[""]) >= opset:
        return source
    require_old_kernels(source)
    model = copy.deepcopy(source.proto)
    del model.graph.node[:]
    model.graph.node.extend(source.nodes)
    fed = {value.name for value in model.graph.input}

    def stored(name: str) -> np.ndarray | None:
        return source.weights[name].value if name in source.weights and name not in fed else None

    try:
        Raiser(model.graph, lambda: _typed(source), stored).raise_graph(model.graph, old, opset)
    except (LookupError, StopIteration, TypeError, ValueError, AttributeError) as error:
        raise CompileError(
            f"Cannot raise opset {old} to {opset}: {error}. Export the model again."
        ) from error
    next(entry for entry in model.opset_import if not entry.domain).version = opset
    needed = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(model.ir_version, needed)
    return source.converted(model)


def _inline(model: ModelProto) -> ModelProto:
    # ONNX Runtime reads a function's nodes at the model's opset, whichever the function states.
    versions = {opset.domain: opset.version for opset in model.opset_import}
    for opset in (opset for function in model.functions for opset in function.opset_import):
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
        if opset.domain not in versions:
            model.opset_import.append(opset)
        opset.version = versions.setdefault(opset.domain, opset.version)
    # ONNX's inliner forgets the defaults of attributes. Whether a call in a function gives one is
    # known only when that function's own call is gone, so the outermost go first.
    while True:
        _give_defaults(model)
        called = {(n.domain, n.op_type) for f in model.functions for n in all_nodes(f.node)}
        names = {(f.domain, f.name) for f in model.functions}
        if not names & called or names <= called:
            return onnx.inliner.inline_local_functions(model)
        model = onnx.inliner.inline_selected_functions(model, sorted(names - called))
        inner = [f for f in model.functions if (f.domain, f.name) in called]
        del model.functions[:]
        model.functions.extend(inner)


def _give_defaults(model: ModelProto) -> None:
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    for node in model_nodes(model):
        given = {attribute.name for attribute in node.attribute}
        missing = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(attribute for attribute in missing if attribute.name not in given)


def _typed(source: Source) -> GraphProto:
    """The graph with the type of each value, as far as inference finds it."""
    model = source.without_large_weights()
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.extend(source.nodes)
    model.graph.value_info.extend(
        helper.make_tensor_value_info(name, kind.dtype, None)
        for name, kind in foreign_types(source).items()
        if kind.dtype
    )
    return onnx.shape_inference.infer_shapes(model).graph
