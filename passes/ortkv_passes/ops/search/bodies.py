"""The searches in standard operators, on a tile of centres at a time."""

from onnx import FunctionProto

from ...ir import dims
from ...ir.graph import Node
from ...ir.registry import BODIES
from ..functions import function
from .neutral import NEAREST, SEARCHES, SPATIAL_INDEX, Form

_PAIRS_IN_A_TILE, _PAIRS_ON_A_DEVICE = 1 << 20, 1 << 25
_NEAREST = "Nearest <form, root> (Centres, Points, K, Index)"
_FIRST_WITHIN = "FirstWithin <negated, root, strict> (Centres, Points, K, Radius, Index)"
_SUMS = (
    "sum = Identity (s0)",
    "sum = Add (s0, s1)",
    "first = Add (s0, s1) sum = Add (first, s2)",
    "even = Add (s0, s2) odd = Add (s1, s3) sum = Add (even, odd)",
)
_OPERANDS = """
    centres_shape = Shape (Centres)
    points_shape = Shape (Points)
    centre_count = Gather (centres_shape, one)
    point_count = Gather (points_shape, one)
    start = Squeeze (zero)
    step = Squeeze (one)
    outside = Squeeze (point_count)
    positions = Range (start, outside, step)
    by_axis = Transpose <perm = [0, 2, 1]> (Points)
"""


@BODIES.add(" ".join(SEARCHES))
def _standard_body(node: Node) -> FunctionProto:
    return _body(node, _PAIRS_IN_A_TILE)


def device_search_body(node: Node) -> FunctionProto:
    """With tiles that fill a GPU."""
    return _body(node, _PAIRS_ON_A_DEVICE)


def _body(node: Node, pairs: int) -> FunctionProto:
    """A coordinate at a time, which rounds like a sum over them and runs several times as fast."""
    points, attrs = node.operand(1), node.attrs
    axes = range((dims.static(points.shape[2:]) or [0])[0])
    size = dims.product([*node.outputs[0].shape[:2], points.shape[1]])
    is_small = isinstance(size, int) and size <= pairs
    text, tile = _OPERANDS, ""
    for axis in axes:
        low, high = ("zero", "one", "two", "three", "four")[axis : axis + 2]
        text += f"p{axis} = Slice (by_axis, {low}, {high}, one)\n"
        tile += f"""
            c{axis} = Slice (tile, {low}, {high}, two)
            gap{axis} = Sub (c{axis}, p{axis})
            s{axis} = Mul (gap{axis}, gap{axis})
        """
    tile += f"{_SUMS[axes[-1]]} d = {'Sqrt' if attrs['root'] else 'Identity'} (sum)\n"
    tile += _nearest(node) if node.op == NEAREST else _first_within(node)
    if is_small:
        text += f"tile = Identity (Centres) {tile} Y = Identity (y) Indices = Identity (indices)"
    else:
        text += _in_tiles(tile, pairs, "float" if node.op == NEAREST else "int64")
    case = (*(f"{key}{value}" for key, value in sorted(attrs.items())), f"width{len(axes)}")
    case += ("whole" if is_small else "tiled",)
    signature = _NEAREST if node.op == NEAREST else _FIRST_WITHIN
    return function(signature, text, case, node.graph.opset, outputs="Y, Indices")


def _nearest(node: Node) -> str:
    match Form(node.attrs["form"]):
        case Form.TOP_K:
            return "y, indices = TopK <largest = 0> (d, K)\n"
        case Form.NEGATED_TOP_K:
            return "negated = Neg (d) most, indices = TopK (negated, K) y = Neg (most)\n"
        case Form.ARG_MIN:
            return "indices = ArgMin <axis = 2> (d) y = GatherElements <axis = 2> (d, indices)\n"
    least = "ReduceMin (d, two)" if node.graph.opset >= 18 else "ReduceMin <axes = [2]> (d)"
    return f"y = {least} y_shape = Shape (y) indices = Expand (zero, y_shape)\n"


def _first_within(node: Node) -> str:
    strict, negated = node.attrs["strict"], node.attrs["negated"]
    name = ("Greater" if negated else "Less") + "OrEqual" * (strict == negated)
    return f"""
        test = {name} (d, Radius)
        marked = Where (test, {"outside, positions" if negated else "positions, outside"})
        y, indices = TopK <largest = 0> (marked, K)
    """


def _in_tiles(tile: str, pairs: int, dtype: str) -> str:
    """A Loop stacks results of one shape only, so the last tile repeats its last centre."""
    text = f"""
        budget = Constant <value = int64[1] {{{pairs}}}> ()
        centres_batch = Gather (centres_shape, zero)
        points_batch = Gather (points_shape, zero)
        is_shared = Equal (centres_batch, one)
        batch = Where (is_shared, points_batch, centres_batch)
        pairs_in_row = Mul (batch, point_count)
        divisor = Max (pairs_in_row, one)
        fitting = Div (budget, divisor)
        most_rows = Max (fitting, one)
        last = Sub (centre_count, one)
        further_trips = Div (last, most_rows)
        needed_trips = Add (further_trips, one)
        trips = Max (needed_trips, one)
        rounded_up = Add (last, trips)
        rows = Div (rounded_up, trips)
        row_count = Squeeze (rows)
        first_rows = Range (start, row_count, step)
        trip_count = Squeeze (trips)
        always = Constant <value = bool {{1}}> ()
        Y_tiles, Indices_tiles = Loop (trip_count, always) <
            body = one_tile (int64 trip, bool going)
                => (bool goes_on, {dtype}[?,?,?] y, int64[?,?,?] indices) {{
                goes_on = Identity (going)
                offset = Mul (trip, row_count)
                own_rows = Add (first_rows, offset)
                real_rows = Min (own_rows, last)
                tile = Gather <axis = 1> (Centres, real_rows)
                {tile}
            }}
        >
        stacked_shape = Concat <axis = 0> (trips, batch, rows, K)
        all_rows = Mul (trips, rows)
        joined_shape = Concat <axis = 0> (batch, all_rows, K)
    """
    for name in ("Y", "Indices"):  # ONNX's reference evaluator needs the first Reshape
        text += f"""
            {name}_stacked = Reshape <allowzero = 1> ({name}_tiles, stacked_shape)
            {name}_by_batch = Transpose <perm = [1, 0, 2, 3]> ({name}_stacked)
            {name}_joined = Reshape <allowzero = 1> ({name}_by_batch, joined_shape)
            {name} = Slice ({name}_joined, zero, centre_count, one)
        """
    return text


@BODIES.add(SPATIAL_INDEX)
def _no_index(node: Node) -> FunctionProto:
    """The searches' functions need none, and their kernels build their own if it is empty."""
    text = """
        shape = Shape (Points)
        nothing = Slice (shape, zero, zero)
        Y = Cast <to = 6> (nothing)
    """
    return function("SpatialIndex (Points)", text, (), node.graph.opset)
