"""The targets. `Target` says what each field means."""

from onnx import TensorProto

from ortkv_format.manifest import INTEGERS

from ..errors import CompileError
from ..ir.graph import FLOAT, HALVES
from ..ops.attention.bodies import flash_body
from ..ops.attention.cached import CACHED_ATTENTION
from ..ops.convolve import use_convolve
from ..ops.functions import inlined, with_overloads
from ..ops.fused_norm import fuse_norms
from ..ops.linear import fuse_linear
from ..ops.linear_attention import fuse_linear_attention
from ..ops.norm import expose_norms, hide_false_norms
from ..ops.rotary import fuse_rotary
from ..ops.search.bodies import device_search_body
from ..ops.search.neutral import SEARCHES
from ..program import Target
from .causal import flag_causal_masks
from .cuda.attention import fuse_attention
from .cuda.guards import guard_positions
from .cuda.heads import pad_heads
from .cuda.lengths import count_on_device, lengths_as_shapes
from .cuda.opset import preferred_opset, spell_out_elu
from .cuda.replay import free_of_length
from .cuda.rotary import use_rotary_embedding
from .cuda.write import write_in_place
from .empty import count_axes_from_the_front, pad_empty_convolutions, pad_empty_tiles
from .experts import split_by_expert
from .halves import drop_round_trips, narrow_cache
from .index import index_points
from .narrow import narrow_weights
from .precision import PRECISIONS, convert_precision
from .scatter import scatter_by_elements
from .tiles import tile_attention, tile_intermediates, tile_on_device
from .workarounds import cast_before_transposing, keep_quantizers_apart, widen_float16_views

# From here on Reshape can make an empty tensor, and Softmax has its present meaning.
LOWEST_OPSET = 14
# The CPU provider keeps 16-bit intermediates in float32, where they may be larger.
_AS_THE_CPU_HOLDS_THEM: dict[int, int] = dict.fromkeys(HALVES, FLOAT)
_FOR_ANY_PROVIDER = (
    keep_quantizers_apart,
    pad_empty_convolutions,
    pad_empty_tiles,
    count_axes_from_the_front,
    hide_false_norms,
    scatter_by_elements,
)

_CPU = Target(
    name="onnxruntime",
    opset=LOWEST_OPSET,
    cache_types=_AS_THE_CPU_HOLDS_THEM,
    weight_types=(TensorProto.BFLOAT16, TensorProto.FLOAT16),
    lowerings=(
        tile_intermediates,
        index_points,
        flag_causal_masks,
        fuse_linear_attention,
        fuse_rotary,
        expose_norms,
        split_by_expert,
        fuse_linear,
        use_convolve,
        fuse_norms,
        narrow_weights,
    ),
    workarounds=(*_FOR_ANY_PROVIDER, widen_float16_views),
    precisions=INTEGERS,  # `integer/` converts the finished graphs
    bodies={CACHED_ATTENTION: flash_body},
    package=with_overloads,
    tabulates_lengths=True,
)
# Standard operators only. It must also be right in a browser, which runs the CPU provider.
_PORTABLE = Target(
    name="portable",
    opset=LOWEST_OPSET,
    cache_types=_AS_THE_CPU_HOLDS_THEM,
    weight_types=(),
    lowerings=(tile_intermediates, tile_attention),
    softmax_needs_rows=True,
    workarounds=(*_FOR_ANY_PROVIDER, widen_float16_views),
    bodies={},
    package=inlined,
)
# Standard and contributed operators that ONNX Runtime's CUDA provider fuses. They run on a CPU too.
_CUDA = Target(
    name="cuda",
    opset=LOWEST_OPSET,
    preferred_opset=preferred_opset,
    cache_types={},
    weight_types=(),
    lowerings=(
        tile_on_device,
        spell_out_elu,
        fuse_linear_attention,
        use_rotary_embedding,
        expose_norms,
        guard_positions,
        pad_heads,
        convert_precision,
        narrow_cache,
        drop_round_trips,
        write_in_place,
        fuse_attention,
        drop_round_trips,
        lengths_as_shapes,
        free_of_length,
    ),
    workarounds=(*_FOR_ANY_PROVIDER, cast_before_transposing, count_on_device),
    precisions=tuple(PRECISIONS),
    bodies=dict.fromkeys(SEARCHES, device_search_body),
    package=inlined,
)
TARGETS = {target.name: target for target in (_CPU, _CUDA, _PORTABLE)}


def find_target(name: str, precision: str | None = None) -> Target:
    """Raises if there is no such target, or it has no such precision."""
    if name not in TARGETS:
        raise CompileError(f"Unknown target {name!r}. Expected {' or '.join(map(repr, TARGETS))}.")
    if precision is not None and precision not in TARGETS[name].precisions:
        owners = {p: target.name for target in TARGETS.values() for p in target.precisions}
        if precision in owners:
            raise CompileError(
                f"The precision {precision!r} needs the target {owners[precision]!r}, not {name!r}."
            )
        raise CompileError(f"Unknown precision {precision!r}. Expected {', '.join(owners)}.")
    return TARGETS[name]
