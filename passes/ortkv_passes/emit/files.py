"""Writes graphs as ONNX files."""

import copy
from dataclasses import replace
from pathlib import Path

from onnx import TypeProto, ValueInfoProto, helper

from ..ir.constants import scalar
from ..ir.graph import BOOL, Tensor
from ..ir.protos import all_nodes, names_read
from ..ir.source import Source
from ..lower.compressed import TOKEN_AXIS
from ..lower.nodes import OnnxNodes
from ..program import EntryPoint, Program
from .manifest import token_tensors
from .weights_file import WeightsFile


def write_graphs(program: Program, folder: Path) -> None:
    weights = WeightsFile(folder)
    for name, entry in program.graphs.items():
        write_graph(folder / f"{name}.onnx", program, entry, weights)
    write_source(folder / "whole.onnx", program.source, weights)


def write_graph(path: Path, program: Program, entry: EntryPoint, weights: WeightsFile) -> None:
    if not entry.outputs:  # ONNX needs one, even if all the work is another graph's
        nothing = program.unused_names().numbered("nothing")
        entry = replace(entry, outputs={nothing: scalar(program.graph, True, BOOL)})
    source, spelled, tokens = program.source, OnnxNodes(program, entry), token_tensors(program)
    graph = helper.make_graph(
        spelled.nodes,
        path.stem,
        [_declare(n, x, TOKEN_AXIS if n in tokens else None) for n, x in entry.inputs.items()],
        [_declare(name, x) for name, x in entry.outputs.items()],
        [weights.tensor(*pair) for pair in {**entry.defaults, **spelled.constants}.items()],
        value_info=[_declare(name, x) for name, x in spelled.opaque.items()],
    )
    functions = spelled.functions.values()
    opsets = {"": program.graph.opset}
    opsets |= {node.domain: source.opsets.get(node.domain, 1) for node in all_nodes(graph.node)}
    opsets = {o.domain: o.version for function in functions for o in function.opset_import} | opsets
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid(*pair) for pair in sorted(opsets.items())],
        functions=functions,
        producer_name="ortkv",
        ir_version=source.proto.ir_version,
    )
    path.write_bytes(program.target.package(model).SerializeToString(deterministic=True))


def write_source(path: Path, source: Source, weights: WeightsFile) -> None:
    """The model as it was given, on the shared weights. It rests on none of our assumptions."""
    model = copy.deepcopy(source.proto)
    graph = model.graph
    del graph.node[:], graph.value_info[:]
    graph.node.extend(source.nodes)
    used = {*names_read(graph), *(value.name for value in graph.input)}
    graph.initializer.extend(weights.tensor(n, w) for n, w in source.weights.items() if n in used)
    path.write_bytes(model.SerializeToString(deterministic=True))


def _declare(name: str, x: Tensor, free_axis: int | None = None) -> ValueInfoProto:
    """Only fixed lengths are written: ONNX Runtime takes equal symbols as a promise."""
    if x.type_proto or not x.dtype:
        return helper.make_value_info(name, TypeProto.FromString(x.type_proto))
    shape = [
        dim if isinstance(dim, int) and axis != free_axis else None
        for axis, dim in enumerate(x.known_shape or ())
    ]
    return helper.make_tensor_value_info(name, x.dtype, None if x.known_shape is None else shape)
