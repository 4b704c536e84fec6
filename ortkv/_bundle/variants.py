"""Derives the graph for a cache that is stored in other element types than the declared ones."""

from pathlib import Path

import numpy as np
import onnx

from ortkv._builder import Builder
from ortkv_format.encodings import Encodings
from ortkv_format.manifest import Manifest


def derive(source: Path, manifest: Manifest, encodings: Encodings) -> bytes:
    """The graph in `source`, taking each cache tensor and returning its new rows as encoded.

    Arithmetic stays as it was, and large weights stay in their file. An input is cast just before
    its first use, so that one attention's wide copy is live at a time.
    """
    stored: dict[str | None, int] = {}
    for entry in manifest.cache:
        if (dtype := encodings[entry.name].dtype) != entry.dtype:
            names = (entry.name, entry.grows.rows if entry.grows else None)
            stored |= dict.fromkeys(names, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    model, op = onnx.load(source, load_external_data=False), Builder()
    graph = model.graph
    changed = [value for value in (*graph.input, *graph.output) if value.name in stored]
    wide = {value.name: f"{value.name}/as_declared" for value in changed}
    waiting = {v.name: v.type.tensor_type.elem_type for v in graph.input if v.name in stored}
    for node in graph.node:
        for index, name in enumerate(node.input):
            if name in wide and node.op_type != "Shape":
                node.input[index] = wide[name]
                if name in waiting:
                    op.node("Cast", name, outputs=[wide[name]], to=waiting.pop(name))
        op.add(node)
        for index, name in enumerate(node.output):
            if name in wide:
                node.output[index] = wide[name]
                op.node("Cast", wide[name], outputs=[name], to=stored[name])
    for value in changed:
        graph.value_info.append(onnx.helper.make_value_info(wide[value.name], value.type))
        value.type.tensor_type.elem_type = stored[value.name]
    graph.ClearField("node")
    graph.node.extend(op.take())
    return model.SerializeToString(deterministic=True)
