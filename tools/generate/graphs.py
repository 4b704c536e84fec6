"""Writes the ONNX graphs that the package ships: python -m tools.generate.graphs"""

import onnx

from ortkv._runtime.ort.providers import PROBE
from ortkv._twinkv.node import MODEL_PATH
from tools.graphs.build import parse


def probe_model() -> onnx.ModelProto:
    return parse("probe (float[N] x) => (float[N] y) { y = Neg(x) }", opset=13, ir=8)


if __name__ == "__main__":
    from tools.generate.twinkv_function import build_model  # It needs onnxscript.

    onnx.save(probe_model(), PROBE)
    onnx.save(build_model(), MODEL_PATH)
