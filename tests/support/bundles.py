"""Bundles written by hand in format 1, for corners and faults that the compiler does not make."""

import onnx

import ortkv
from ortkv._bundle.folder import seal
from ortkv_format.codec import parse_manifest
from tools.graphs.build import parse


def write_bundle(folder, graphs, opset=21, **manifest):
    """`graphs` has the texts of prime, query and perhaps whole. `manifest` overrides defaults."""
    folder.mkdir(parents=True, exist_ok=True)
    graphs = {"whole": graphs["query"], **graphs}
    for name, text in graphs.items():
        onnx.save(parse(text, opset=opset), folder / f"{name}.onnx")
    defaults = {
        "format": 1,
        "fingerprint": "",
        "files": {f"{name}.onnx": {"bytes": 0, "sha256": ""} for name in graphs},
        "graphs": {name: f"{name}.onnx" for name in graphs},
        "target": "onnxruntime",
        "mode": "query",
        "chunking": {"exact": True},
    }
    return seal(ortkv.Bundle, folder, parse_manifest(defaults | manifest))
