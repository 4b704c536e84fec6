"""Writes the ONNX graphs that the package ships: python -m tools.generate.graphs"""

import onnx

from ortkv._runtime.ort.device import SCATTER
from ortkv._twinkv.node import MODEL_PATH
from tools.graphs.build import parse


def scatter_model() -> onnx.ModelProto:
    inputs = "uint8[H, W] data, int64[N, 1] lines, uint8[N, W] updates"
    body = "updated = ScatterND(data, lines, updates)"
    return parse(f"scatter ({inputs}) => (uint8[H, W] updated) {{ {body} }}", opset=13, ir=8)


if __name__ == "__main__":
    from tools.generate.twinkv_function import build_model  # It needs onnxscript.

    onnx.save(scatter_model(), SCATTER)
    onnx.save(build_model(), MODEL_PATH)
