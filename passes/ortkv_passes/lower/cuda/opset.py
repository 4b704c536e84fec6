"""Which opset to compile at. The fused operators need 24, where some others have no kernel."""

from ...ir.graph import Graph
from ...ir.protos import all_nodes, op_name
from ...program import Program

FUSED_OPSET = 24  # the CUDA provider has no kernel for later versions of Attention
# ONNX Runtime 1.32 runs the first only on the host from opset 22 on, and the second nowhere.
_LEAVE_THE_DEVICE = {"MaxPool", "InstanceNormalization", "Elu", "Selu", "ThresholdedRelu"}
_LOSE_THEIR_KERNEL = {"RoiAlign", "MaxRoiPool", "GlobalLpPool", "Bernoulli", "Multinomial"}
_LOSE_THEIR_KERNEL |= {f"Random{a}{b}" for a in ("Normal", "Uniform") for b in ("", "Like")}


def preferred_opset(program: Program) -> int:
    """A cache that grows in place is worth a detour through the host, most often in `prime`."""
    used = {op_name(node) for node in all_nodes(program.source.nodes)}
    grows = any(spec.role == "grow" for spec in program.inputs)
    loses = used & (_LOSE_THEIR_KERNEL if grows else _LOSE_THEIR_KERNEL | _LEAVE_THE_DEVICE)
    return program.target.opset if loses else FUSED_OPSET


def has_standard_attention(graph: Graph) -> bool:
    return graph.opset == FUSED_OPSET
