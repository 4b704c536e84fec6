"""Distances between keys, in memory that grows with their number and not with its square."""

from ortkv._builder import FLOAT, INT64, Builder, Value
from ortkv._compression.tokens import FAR, Tokens

_TILE_SCORES = 1 << 20
_LANES = 8
_CELL_DISTANCES = 1 << 22
_SMALLEST_CELL, _LARGEST_CELL = 128, 1024


def nearest(op: Builder, points: Value, centres: Value, usable: Value, metric: Value) -> Value:
    """For each of the points [B, H, n, d], the index of its nearest usable centre."""
    leading, n, count = op.Shape(points, end=2), op.length(points, 2), op.length(centres, 2)
    weighted = centres @ metric
    offsets = op.Where(
        op.Unsqueeze(usable, [3]), op.ReduceSum(weighted * centres, [3]) * -0.5, -FAR
    )
    # The offsets ride in the product, against a column of ones.
    columns = op.Transpose(op.Concat(weighted, offsets, axis=3), perm=[0, 1, 3, 2])
    points = op.Pad(points, [0, 1], 1.0, [3])
    lanes, last_centre = _ceiling(count, _LANES), op.on_device(count - 1)
    columns = op.Gather(columns, op.Min(op.count_to(lanes * _LANES), last_centre), axis=3)
    steps = _ceiling(n, op.Max(_TILE_SCORES / (op.ReduceProd(leading) * count), 64))
    tile = _ceiling(n, steps)
    first, folded = op.count_to(tile), op.shape(leading, tile, _LANES, lanes)
    members = op.shape(leading, tile, _LANES, 1)
    stride, last, per_member = (op.on_device(length) for length in (tile, n - 1, lanes))

    def body(index: Value) -> list[Value]:
        rows = op.Gather(points, op.Min(first + index * stride, last), axis=2)
        scores = op.Reshape(rows @ columns, folded)
        # ArgMax is scalar code and ReduceMax is not, so most of the scores see only the latter.
        lane = op.ArgMax(op.ReduceMax(scores, [3]), axis=4)
        member = op.ArgMax(op.GatherElements(scores, op.Expand(lane, members), axis=4), axis=3)
        return [op.Reshape(member * per_member + lane, [-1])]  # Some runtimes stack only vectors.

    (tiles,) = op.loop(steps, body, stacked=[(INT64, 1)])
    tiles = op.Reshape(tiles, op.shape(-1, leading, tile))
    joined = op.Reshape(op.Transpose(tiles, perm=[1, 2, 0, 3]), op.shape(leading, -1))
    return op.Min(op.Slice(joined, [0], n, [2]), last_centre)


def farthest_point_gaps(op: Builder, tokens: Tokens) -> Value:
    """Each key's squared distance from those that farthest-point sampling took before it.

    Sampling K of n keys takes K passes over them all. So keys are sorted into cells of neighbours,
    which are sampled side by side; comparing gaps then shares the budget between the cells.
    """
    n, leading = tokens.n, tokens.batch_and_heads
    fits = _CELL_DISTANCES / (op.ReduceProd(leading) * n)
    cells = _ceiling(n, op.Min(op.Max(fits, _SMALLEST_CELL), _LARGEST_CELL))
    size = _ceiling(n, cells)
    order = _neighbours_together(op, tokens, cells)
    slots = op.count_to(cells * size)
    end = op.on_device(n)
    rows = op.Gather(order, op.Min(slots, end - 1), axis=2)
    real = op.Reshape(
        op.GatherElements(tokens.valid, rows, axis=2) & (slots < end), op.shape(-1, size)
    )

    points = op.rows(tokens.centred, rows)
    weighted = points @ tokens.metric
    squares = op.ReduceSum(weighted * points, [3])
    left = op.Pad(op.Concat(weighted * -2.0, squares, axis=3), [0, 1], 1.0, [3])
    right = op.Concat(op.Pad(points, [0, 1], 1.0, [3]), squares, axis=3)
    by_cell = op.shape(-1, size, op.length(left, 3))
    distances = op.Reshape(left, by_cell) @ op.Transpose(op.Reshape(right, by_cell), perm=[0, 2, 1])
    taken = op.Expand(-FAR, op.shape(op.length(real, 0), 1))

    def take_one(_: Value, gaps: Value, scores: Value) -> list[Value]:
        chosen = op.ArgMax(gaps, axis=1)
        gap = op.GatherElements(gaps, chosen, axis=1)
        scores = op.ScatterElements(scores, chosen, gap, axis=1, reduction="max")
        gaps = op.Min(gaps, op.GatherND(distances, chosen, batch_dims=1))
        return [op.ScatterElements(gaps, chosen, taken, axis=1), scores]

    steps = op.Min(size, tokens.count, 2 * _ceiling(tokens.count, cells))
    start = [op.Where(real, FAR, -FAR), op.Expand(-FAR, op.Shape(real))]
    gaps, scores = op.loop(steps, take_one, [(x, (FLOAT, 2)) for x in start])
    # The keys not reached may be each other's neighbours, so their gaps are overstated.
    scores = op.Reshape(op.Max(scores, gaps * 0.25), op.shape(leading, -1))
    scores = op.Slice(scores, [0], n, [2])
    return op.ScatterElements(scores, order, scores, axis=2)


def _neighbours_together(op: Builder, tokens: Tokens, cells: Value) -> Value:
    """The rows, sorted by their nearest of a few landmarks. Padding comes last."""
    count = op.Min(2 * cells, tokens.n)
    rows = op.count_to(count) * op.on_device(tokens.n) / op.on_device(count)
    landmarks, usable = (op.Gather(x, rows, axis=2) for x in (tokens.centred, tokens.valid))
    labels = nearest(op, tokens.centred, landmarks, usable, tokens.metric)
    return op.top(op.Where(tokens.valid, labels, op.on_device(count)), tokens.n, largest=False)[1]


def _ceiling(dividend: Value, divisor: Value | int) -> Value:
    return (dividend + divisor - 1) / divisor
