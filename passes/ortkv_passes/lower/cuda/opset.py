"""Which opset to compile at. The fused operators need 24, where some others have no kernel."""

from ...ir.build import op
from ...ir.constants import scalar
from ...ir.graph import Graph, Tensor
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
    may_attend = any(name in ("Softmax", "Exp") or name.endswith("Attention") for name in used)
    grows = may_attend and any(spec.role == "grow" for spec in program.inputs)
    loses = used & (_LOSE_THEIR_KERNEL if grows else _LOSE_THEIR_KERNEL | _LEAVE_THE_DEVICE)
    return program.target.opset if loses else FUSED_OPSET


def spell_out_elu(program: Program) -> Program:
    """Codecs have one in every layer, and each would take a stream's step through the host.

    Elu(x)  ->  Where(x > 0, x, alpha * (Exp(x) - 1))
    """

    def spelled(x: Tensor) -> Tensor | None:
        if x.op != "Elu":
            return None
        numbers = 0, 1, x.node.attrs.get("alpha", 1.0)
        zero, one, alpha = (scalar(x.graph, number, x.dtype) for number in numbers)
        below = op("Mul", op("Sub", op("Exp", x.source), one), alpha)
        return op("Where", op("Greater", x.source, zero), x.source, below)

    leaves = program.stream and has_standard_attention(program.graph)
    return program.replacing(spelled) if leaves else program


def has_standard_attention(graph: Graph) -> bool:
    return graph.opset == FUSED_OPSET
