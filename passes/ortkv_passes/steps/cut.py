"""Cut: what depends on anchors alone goes to `prime`, and what crosses over is the cache."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnx import TensorProto

from ..core import dims
from ..core.build import cast
from ..core.constants import integers
from ..core.dims import Atom
from ..core.graph import BOOL, FLOAT, FLOATS, HALVES, INT64, Tensor, Type
from ..core.lengths import ANCHORS
from ..core.rewrite import Rewrite
from ..core.topology import Topology
from ..program import Program

_INTEGERS = [
    getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)
]
STORABLE = {BOOL, *FLOATS, *_INTEGERS}
# Free or nearly, and larger than what they read: the cache holds their operands.
_EXPANDING = {"repeat", "iota", "integers", "DequantizeLinear", "com.microsoft::DequantizeLinear"}


@dataclass
class Slot:
    """A cache tensor: `made` by prime, or grown by each step's `rows` along `axis`."""

    made: Tensor
    rows: Tensor | None = None
    axis: int = 0


@dataclass
class Cut:
    slots: dict[Tensor, Slot] = field(default_factory=dict)  # by the query graph's input
    # Where the query graph reads lengths that were the anchors'.
    length_sources: dict[Atom, tuple[Tensor, int | None]] = field(default_factory=dict)
    controls: dict[str, Tensor] = field(default_factory=dict)


def in_prime(x: Tensor) -> bool:
    return not x.varies & ~ANCHORS


def cut_anchors(program: Program, cut: Cut, roots: list[Tensor]) -> list[Tensor]:
    """The roots, reading cache inputs where they read anchor tensors."""
    graph, rewrite = program.graph, Rewrite()
    for tensor in Topology(roots, _is_cached).given:
        # ONNX Runtime keeps float16 intermediates in float32 on the CPU, where they may be larger.
        made = cast(tensor, FLOAT) if tensor.dtype in HALVES else tensor
        given = graph.input("cache", Type(made.dtype, made.known_shape, made.type_proto), ANCHORS)
        cut.slots[given] = Slot(made)
        rewrite.tensors[tensor] = cast(given, tensor.dtype)
    return rewrite.run(roots)


def _is_cached(x: Tensor) -> bool:
    worthwhile = x.dtype in STORABLE and x.op not in _EXPANDING
    return x.varies == ANCHORS and (worthwhile or x.op == "input")


def route_anchor_lengths(program: Program, cut: Cut) -> None:
    """Read each anchor length off a query input that shares it, or else cache it."""
    graph = program.graph
    shared = {
        atom: (spec.queries, axis)
        for spec in program.inputs
        if spec.queries is not None
        for axis, dim in enumerate(spec.queries.known_shape or ())
        if (atom := dims.as_atom(dim))
    }
    for atom in list(graph.lengths.sources):
        if graph.lengths.varies(dims.of(atom)) != ANCHORS:
            continue
        if atom in shared:
            cut.length_sources[atom] = shared[atom]
        else:
            given = graph.input("cache", Type(INT64, (1,)), ANCHORS)
            cut.slots[given] = Slot(integers(graph, [dims.of(atom)]))
            cut.length_sources[atom] = given, None
