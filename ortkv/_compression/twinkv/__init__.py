"""TwinKV repair (arXiv 2608.27128) as the ONNX operator `ortkv::TwinKVRepair`."""

from ortkv._compression.twinkv.node import INPUTS, OPSET, OUTPUTS, function_proto, settings
from ortkv._compression.twinkv.repair import RepairResult, Swap, twinkv_repair
from ortkv._compression.twinkv.status import Status, raise_for_status

__all__ = [
    "INPUTS",
    "OPSET",
    "OUTPUTS",
    "RepairResult",
    "Status",
    "Swap",
    "function_proto",
    "raise_for_status",
    "settings",
    "twinkv_repair",
]
