"""Writes the runtime's binary files: the scatter graph, and the fixtures of the current format.

python tools/make_fixtures.py
"""

import onnx
import onnx.parser

from ortkv._runtime.device import SCATTER

SCATTER_GRAPH = """
<ir_version: 8, opset_import: ["": 13]>
scatter (uint8[H, W] data, int64[N, 1] lines, uint8[N, W] updates) => (uint8[H, W] updated) {
    updated = ScatterND(data, lines, updates)
}
"""

if __name__ == "__main__":
    onnx.save(onnx.parser.parse_model(SCATTER_GRAPH), SCATTER)
