"""The compressed graph again, for a cache that stores its keys and values as float16."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from .names import Names


def save_float16(source: Path, path: Path, stored: Collection[str], names: Names) -> None:
    """The inputs and outputs in `stored` become float16. All arithmetic stays float32.

    An input is widened just before its first use, so that one attention's copy is live at a time.
    """
    model = onnx.load(source, load_external_data=False)
    graph = model.graph
    wide = {
        value.name: names.numbered("float32")
        for value in (*graph.input, *graph.output)
        if value.name in stored
    }
    waiting = {value.name for value in graph.input} & wide.keys()
    nodes = []
    for node in graph.node:
        for index, name in enumerate(node.input):
            if name in wide and node.op_type != "Shape":
                node.input[index] = wide[name]
                if name in waiting:
                    waiting.remove(name)
                    nodes.append(_cast(name, wide[name], TensorProto.FLOAT))
        narrowed = [_cast(wide[n], n, TensorProto.FLOAT16) for n in node.output if n in wide]
        node.output[:] = [wide.get(name, name) for name in node.output]
        nodes += [node, *narrowed]
    for value in (*graph.input, *graph.output):
        if value.name in wide:
            graph.value_info.append(helper.make_value_info(wide[value.name], value.type))
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    graph.ClearField("node")
    graph.node.extend(nodes)
    path.write_bytes(model.SerializeToString(deterministic=True))


def _cast(source: str, target: str, to: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], to=to)
