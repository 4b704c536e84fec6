"""The targets. `Target` says what each field means."""

from onnx import TensorProto

from ..ir.graph import FLOAT, HALVES
from ..ops.attention.bodies import flash_body
from ..ops.attention.cached import CACHED_ATTENTION
from ..ops.functions import inlined, with_overloads
from ..ops.linear import fuse_linear
from ..ops.norm import expose_norms, hide_false_norms
from ..ops.rotary import fuse_rotary
from ..program import Target
from .empty import pad_empty_convolutions, pad_empty_tiles
from .narrow import narrow_weights
from .workarounds import keep_quantizers_apart, widen_float16_views

# From here on Reshape can make an empty tensor, and Softmax has its present meaning.
LOWEST_OPSET = 14
# The CPU provider keeps 16-bit intermediates in float32, where they may be larger.
_AS_THE_CPU_HOLDS_THEM: dict[int, int] = dict.fromkeys(HALVES, FLOAT)
_FOR_ANY_PROVIDER = (
    keep_quantizers_apart,
    pad_empty_convolutions,
    pad_empty_tiles,
    hide_false_norms,
)

_CPU = Target(
    name="onnxruntime",
    opset=LOWEST_OPSET,
    cache_types=_AS_THE_CPU_HOLDS_THEM,
    weight_types=(TensorProto.BFLOAT16, TensorProto.FLOAT16),
    lowerings=(fuse_rotary, expose_norms, fuse_linear, narrow_weights),
    workarounds=(*_FOR_ANY_PROVIDER, widen_float16_views),
    bodies={CACHED_ATTENTION: flash_body},
    package=with_overloads,
)
# Standard operators only. It must also be right in a browser, which runs the CPU provider.
_PORTABLE = Target(
    name="portable",
    opset=LOWEST_OPSET,
    cache_types=_AS_THE_CPU_HOLDS_THEM,
    weight_types=(),
    lowerings=(),
    workarounds=(*_FOR_ANY_PROVIDER, widen_float16_views),
    bodies={},
    package=inlined,
)
TARGETS = {target.name: target for target in (_CPU, _PORTABLE)}
