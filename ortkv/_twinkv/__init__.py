"""TwinKV repair (arXiv 2608.27128) as the ONNX operator `ortkv::TwinKVRepair`."""

from ortkv._twinkv.node import INPUTS, OPSET, OUTPUTS, function_proto, settings
from ortkv._twinkv.status import Status, raise_for_status

__all__ = ["INPUTS", "OPSET", "OUTPUTS", "Status", "function_proto", "raise_for_status", "settings"]
