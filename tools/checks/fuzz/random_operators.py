"""One random step each. A step takes the builder, a value and an axis, and may decline with None.

`ALONG_AXIS` mix the axis that they are given; `ROW_WISE` mix none.
"""

import numpy as np
from onnx import TensorProto

from tools.checks.fuzz.random_graphs import END, Axis, Value, fixed, replaced


def unary(b, x, _):
    return Value(b.node(b.rng.choice(["Tanh", "Sin", "Neg", "Abs", "Sigmoid"]), x), x.axes)


def _combine(b, x, other):
    pair = b.rng.sample([x, other], 2)
    return b.node(b.rng.choice(["Add", "Sub", "Mul", "Max"]), *pair)


def with_constant(b, x, _):
    shape = [a.size if a.size and not a.rows and b.rng.random() < 0.5 else 1 for a in x.axes]
    return Value(_combine(b, x, b.weight(*shape[b.rng.randint(0, x.rank) :])), x.axes)


def _fits(y, x):
    pairs = zip(y.axes[::-1], x.axes[::-1], strict=False)
    return y.rank <= x.rank and all(a.key in (1, c.key) for a, c in pairs)


def binary(b, x, _):
    return Value(_combine(b, x, b.rng.choice([y for y in b.pool if _fits(y, x)])), x.axes)


def select(b, x, _):
    other = b.rng.choice([y for y in b.pool if _fits(y, x)])
    chosen = b.node("Where", b.node("Greater", x, b.number(0.31)), b.number(0.31), x)
    return Value(b.node("Add", chosen, other), x.axes)


def transpose(b, x, _):
    perm = b.rng.sample(range(x.rank), x.rank)
    return Value(b.node("Transpose", x, perm=perm), tuple(x.axes[i] for i in perm))


def unsqueeze(b, x, i):
    if x.rank > 4:
        return None
    return Value(b.node("Unsqueeze", x, b.constant([i])), replaced(x.axes, i, fixed(1), x.axes[i]))


def expand(b, x, i):
    if x.axes[i].key != 1:
        return None
    axes = replaced(x.axes, i, fixed(b.rng.randint(2, 3)))
    return Value(b.node("Expand", x, b.shape(axes)), axes)


def fold(b, x, i):
    if i + 1 >= x.rank:
        return None
    first, second = x.axes[i : i + 2]
    size = first.size and second.size and first.size * second.size
    length = None if size else b.node("Mul", b.length(first), b.length(second))
    both = Axis((first.key, second.key), size, length, first.rows or second.rows, (first, second))
    return b.reshape(x, (*x.axes[:i], both, *x.axes[i + 2 :]))


def unfold(b, x, _):
    folded = [i for i, axis in enumerate(x.axes) if axis.factors]
    if not folded:
        return None
    i = b.rng.choice(folded)
    return b.reshape(x, replaced(x.axes, i, *x.axes[i].factors))


def scramble(b, x, i):
    """Unfold the other way round, which is no transpose."""
    axis = x.axes[i]
    factors = axis.factors[::-1] or (axis.size and axis.size % 2 == 0 and _halves(axis))
    return b.reshape(x, replaced(x.axes, i, *factors)) if factors and x.rank < 5 else None


def _halves(axis):
    return Axis((axis.key, "half"), axis.size // 2, None, axis.rows), Axis(
        "two", 2, None, axis.rows
    )


def linear(b, x, i):
    size, out = x.axes[i].size, b.rng.randint(1, 4)
    if size is None:
        return None
    if i == x.rank - 1 and x.rank == 2 and b.rng.random() < 0.5:
        name = b.node("Gemm", x, b.weight(out, size), b.weight(out), transB=1)
    elif i == x.rank - 1:
        name = b.node("MatMul", x, b.weight(size, out))
    elif i == 1 and x.rank == 3:
        name = b.node("Conv", x, b.weight(out, size, 1), b.weight(out))
    else:
        letters = "abcdefg"[: x.rank]
        equation = f"{letters},{letters[i]}z->{letters.replace(letters[i], 'z')}"
        name = b.node("Einsum", x, b.weight(size, out), equation=equation)
    return Value(b.node("Tanh", name), replaced(x.axes, i, fixed(out)))


def reduce(b, x, i):
    op, keep = b.rng.choice(["ReduceMean", "ReduceMax", "ReduceSum"]), b.rng.random() < 0.7
    if x.rank == 1 or (keep and b.rng.random() < 0.5):
        return Value(b.node("Sub", x, b.reduce(op, x, [i])), x.axes)
    axes = replaced(x.axes, i, *[fixed(1)] * keep)
    return Value(b.reduce(op, x, [i - x.rank], int(keep)), axes)


def any_row(b, x, i):
    """A small discrete reduction, which the queries often leave as it is, and sometimes not."""
    large = b.node("Greater", x, b.number(b.rng.choice([-9, 0.517, 1.517, 9])))
    found = b.reduce("ReduceMax", b.node("Cast", large, to=TensorProto.INT32), [i])
    flag = b.node("Cast", found, to=TensorProto.BOOL)
    return Value(b.node("Where", flag, b.node("Neg", x), x), x.axes)


def softmax(b, x, i):
    return Value(b.node(b.rng.choice(["Softmax", "LogSoftmax"]), x, axis=i), x.axes)


def layer_norm(b, x, i):
    if i != x.rank - 1 or x.axes[i].size is None or b.opset < 17:
        return None
    return Value(b.node("LayerNormalization", x, b.weight(x.axes[i].size), epsilon=0.1), x.axes)


def scan(b, x, i):
    flags = {"reverse": int(b.rng.random() < 0.3), "exclusive": b.rng.randint(0, 1)}
    return Value(b.node("Sin", b.node("CumSum", x, b.constant(i), **flags)), x.axes)


def _resized(b, x, i, name, how, size):
    old = x.axes[i]
    size = None if old.size is None else size(old.size)
    if size == 0:
        return None
    return Value(name, replaced(x.axes, i, b.measured(name, i, (old.key, how), size, old.rows)))


def window(b, x, i):
    ends = [(1, END, 1), (0, -1, 1), (-1, END, 1), (0, 1, 1), (0, 3, 1), (1, 4, 1), (-2, END, 1)]
    start, stop, step = how = b.rng.choice([*ends, (0, END, 2), (-1, -END, -1), (0, 100, 1)])
    name = b.node("Slice", x, *(b.constant([n]) for n in (start, stop, i, step)))
    return _resized(b, x, i, name, how, lambda size: len(range(size)[start:stop:step]))


def pick(b, x, i):
    if x.rank == 1:
        return None
    index = b.constant(b.rng.choice([0, -1]))
    return Value(b.node("Gather", x, index, axis=i), replaced(x.axes, i))


def pad(b, x, i):
    before, after = how = b.rng.randint(0, 2), b.rng.randint(0, 1)
    pads = np.zeros((2, x.rank), int)
    pads[:, i] = how
    mode = b.rng.choice(["constant", "constant", "edge"])
    name = b.node("Pad", x, b.constant(pads.ravel()), b.number(0.5), mode=mode)
    return _resized(b, x, i, name, how, lambda size: size + before + after)


def shift(b, x, i):
    """Each row takes its neighbour's place."""
    late = b.rng.random() < 0.5
    pads = np.zeros((2, x.rank), int)
    pads[int(late), i] = 1
    ends = (1, END, i) if late else (0, -1, i)
    bounds = [b.constant([n]) for n in ends]
    if b.rng.random() < 0.5:
        name = b.node("Pad", b.node("Slice", x, *bounds), b.constant(pads.ravel()))
    else:
        name = b.node("Slice", b.node("Pad", x, b.constant(pads.ravel())), *bounds)
    return Value(b.node("Add", name, x), x.axes)


def frames(b, x, i):
    """Each row sums some of its neighbours, which are gathered as `unfold` gathers them."""
    pads = np.zeros((2, x.rank), int)
    pads[:, i] = before, after = b.rng.choice([(2, 0), (2, 0), (1, 1), (3, 1)])
    taps = b.rng.choices(range(before + after + 1), k=2)
    places = b.node("Add", b.positions(x.axes[i], 0, 2), b.constant([taps]))
    if b.rng.random() < 0.3:  # not frames: some stay in place, or count from the end
        places = b.node(b.rng.choice(["Min", "Sub"]), places, b.constant([[1, 0]]))
    gathered = b.node("Gather", b.node("Pad", x, b.constant(pads.ravel())), places, axis=i)
    return Value(b.reduce("ReduceSum", gathered, [i + 1], keepdims=0), x.axes)


def convolve(b, x, i):
    size = x.axes[1].size if x.rank == 3 else None
    if size is None or (x.axes[1].rows and not x.axes[i].rows) or i != 2:
        return None
    pads, dilation = b.rng.choice([((2, 0), 1), ((1, 1), 1), ((4, 0), 2), ((0, 2), 1)])
    name = b.node("Conv", x, b.weight(size, size, 3), pads=pads, dilations=[dilation])
    return Value(b.node("Tanh", name), x.axes)


def convolve_rows(b, x, _):
    if x.rank != 3 or x.axes[1] != b.joined:
        return None
    return convolve(b, Value(b.node("Transpose", x, perm=[0, 2, 1]), x.axes[::2] + x.axes[1:2]), 2)


def recur(b, x, _):
    if x.rank != 3 or x.axes[:2] != (b.batch, b.joined) or (size := x.axes[2].size) is None:
        return None
    op, gates = b.rng.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    weights = b.weight(1, 2 * gates, size), b.weight(1, 2 * gates, 2)
    direction = b.rng.choice(["forward", "forward", "reverse"])
    steps = b.node("Transpose", x, perm=[1, 0, 2])
    rows = b.node(op, steps, *weights, hidden_size=2, direction=direction)
    return Value(b.node("Squeeze", rows, b.constant([1])), (x.axes[1], x.axes[0], fixed(2)))


def stack(b, x, i):
    others = [y for y in b.pool if [a.key for a in y.axes] == [a.key for a in x.axes]]
    if b.rng.random() < 0.3:
        name = b.node("Tile", x, b.constant([2 if j == i else 1 for j in range(x.rank)]))
    else:
        name = b.node("Concat", x, b.rng.choice(others), axis=i)
    doubled = _resized(b, x, i, name, "twice", lambda size: 2 * size)
    axis = doubled.axes[i]
    factors = (Axis("two", 2, None, axis.rows), x.axes[i])
    return Value(
        name, replaced(x.axes, i, Axis(axis.key, axis.size, axis.length, axis.rows, factors))
    )


def by_position(b, x, i):
    positions = b.positions(x.axes[i], i, x.rank)
    if b.rng.random() < 0.3:
        positions = b.node("Sub", b.length(x.axes[i]), positions)
    if b.rng.random() < 0.3:
        positions = b.node("Equal", positions, b.constant(b.rng.randint(0, 2)))
    return Value(_combine(b, x, b.node("Sin", b.node("Cast", positions, to=1))), x.axes)


def by_length(b, x, i):
    length = b.length(x.axes[i])
    if b.rng.random() < 0.4:
        length = b.node("Greater", length, b.constant(b.rng.choice([2, 6, 50])))
    return Value(b.node("Add", x, b.node("Cos", b.node("Cast", length, to=1))), x.axes)


def _rows_of(b, x, i, anchors):
    start, stop = b.constant([0]), b.length(b.anchors)
    if not anchors:
        negative = b.node("Neg", b.length(b.queries))
        start, stop = negative if b.rng.random() < 0.5 else stop, b.constant([END])
    axis = b.anchors if anchors else b.queries
    return Value(b.node("Slice", x, start, stop, b.constant([i])), replaced(x.axes, i, axis))


def _joined_axis(b, x):
    places = [i for i, axis in enumerate(x.axes) if axis == b.joined]
    return b.rng.choice(places) if places else None


def apart(b, x, _):
    """Treat anchors and queries differently, and join them again."""
    if b.anchors is None or (i := _joined_axis(b, x)) is None:
        return None
    if b.rng.random() < 0.5:
        sizes = b.shape([b.anchors, b.queries])
        first, second = b.node("Split", x, sizes, axis=i, outputs=2)
    else:
        first, second = (_rows_of(b, x, i, anchors) for anchors in (True, False))
    if b.rng.random() < 0.3 and i == 0:
        indices = b.positions(b.anchors, 0, 2)
        return Value(b.node("ScatterND", x, indices, b.node("Cos", first)), x.axes)
    summary = b.reduce("ReduceMean", first, [i])
    return Value(
        b.node("Concat", b.node("Cos", first), b.node("Add", second, summary), axis=i), x.axes
    )


def one_side(b, x, _):
    if b.anchors is None or (i := _joined_axis(b, x)) is None:
        return None
    return _rows_of(b, x, i, b.rng.random() < 0.3)


def masked_pool(b, x, _):
    """Pool over all rows, once a mask has replaced the queries' or, now and then, other ones."""
    if b.anchors is None or (i := _joined_axis(b, x)) is None:
        return None
    limit = b.length(b.rng.choice([b.anchors, b.anchors, b.queries]))
    seen = b.node(
        b.rng.choice(["Less", "Less", "Greater"]), b.positions(b.joined, i, x.rank), limit
    )
    if b.rng.random() < 0.5:
        kept = b.node("Mul", x, b.node("Cast", seen, to=TensorProto.FLOAT))
    else:
        kept = b.node("Where", seen, x, b.number(b.rng.choice([0, 0, -0.4, 3])))
    pooled = b.reduce(
        b.rng.choice(["ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean"]), kept, [i]
    )
    if i == x.rank - 2 and b.rng.random() < 0.5:
        turned = b.node("Transpose", kept, perm=[*range(i), i + 1, i])
        pooled = b.node("Tanh", b.node("MatMul", x, b.node("MatMul", turned, x)))
    return Value(b.node("Add", x, pooled), x.axes)


def look_up(b, x, _):
    """Rows chosen by their values, or by a stride, among the anchors or among all rows."""
    if b.anchors is None or (i := _joined_axis(b, x)) is None:
        return None
    if b.rng.random() < 0.5:
        best = b.node("ArgMax", b.rng.choice(["a", "a", b.pool[0]]), axis=1)
        rows = b.node("Gather", x, b.node("Reshape", best, b.constant([-1])), axis=i)
    else:
        stop = b.length(b.rng.choice([b.anchors, b.anchors, b.joined]))
        rows = b.node("Slice", x, b.constant([0]), stop, b.constant([i]), b.constant([2]))
    return Value(b.node("Add", x, b.reduce("ReduceMean", rows, [i])), x.axes)


def with_summary(b, x, _):
    """Put the anchors' mean beside each row's features, and apply one layer to both."""
    if b.anchors is None or (i := _joined_axis(b, x)) is None:
        return None
    j = b.rng.randrange(x.rank)
    if x.axes[j].size is None or x.axes[j].rows:
        return None
    mean = b.reduce("ReduceMean", _rows_of(b, x, i, True), [i])
    parts = b.rng.sample([x, b.node("Expand", mean, b.shape(x.axes))], 2)
    both = Value(b.node("Concat", *parts, axis=j), replaced(x.axes, j, fixed(2 * x.axes[j].size)))
    return linear(b, both, j)


def _visible(b, axis, kind):
    rows, columns = b.positions(axis, 0, 2), b.positions(axis, 1, 2)
    causal = b.node("LessOrEqual", columns, rows)
    if kind == "window":
        return b.node("And", causal, b.node("Greater", columns, b.node("Sub", rows, b.constant(3))))
    if kind == "chunks":
        chunks = (b.node("Div", n, b.constant(3)) for n in (columns, rows))
        return b.node("And", causal, b.node("Equal", *chunks))
    if kind == "lookahead":
        return b.node("LessOrEqual", columns, b.node("Add", rows, b.constant(1)))
    if kind == "blocks":
        return b.node("LessOrEqual", *(b.node("Div", n, b.constant(4)) for n in (columns, rows)))
    if kind == "triangle":
        ones = b.node("Expand", b.number(1), b.shape([axis, axis]))
        return b.node("Greater", b.node("Trilu", ones, upper=0), b.number(0))
    if kind == "causal":
        return causal
    anchors = b.node("Less", columns, b.length(b.anchors))
    return b.node("Or", anchors, b.node("Equal", rows, columns)) if kind == "self" else anchors


def _with_padding(b, k, keys):
    """Keys of which some are padding and score NaN or hugely, and the mask of the real ones."""
    score = b.reduce("ReduceMax", k, [k.rank - 1])
    real = b.node("Greater", score, b.number(b.rng.choice([-0.213, 0.113, 9])))
    if b.has_joined_input:  # whose rows that see no key are unspecified; each sees one in three
        phase = b.node("Mod", b.positions(keys, k.rank - 2, k.rank), b.constant(3))
        real = b.node("Or", real, b.node("Equal", phase, b.constant(0)))
    divisor = b.node("Where", real, b.number(1), b.number(b.rng.choice([0, 1e-12, 1])))
    perm = [*range(k.rank - 2), k.rank - 1, k.rank - 2]
    return Value(b.node("Div", k, divisor), k.axes), b.node("Transpose", real, perm=perm)


_MASKS = (
    "none",
    "causal",
    "window",
    "lookahead",
    "blocks",
    "triangle",
    "self",
    "anchors",
    "sliced",
)


def attend(b, x, _, kinds=_MASKS):
    if (i := _joined_axis(b, x)) is None or x.rank < 2:
        return None
    perm = [j for j in range(x.rank) if j != i]
    perm.insert(-1, i)
    x = Value(b.node("Transpose", x, perm=perm), tuple(x.axes[j] for j in perm))
    if x.axes[-1].size is None or x.axes[-1].rows:
        return None
    q, k, v = (linear(b, x, x.rank - 1) for _ in range(3))
    k = Value(b.node("MatMul", k, b.weight(k.axes[-1].size, q.axes[-1].size)), q.axes)
    kind = b.rng.choice(kinds)
    if kind in ("self", "anchors", "sliced") and b.anchors is None:
        kind = "causal"
    if kind == "sliced":
        k, v = (_rows_of(b, y, x.rank - 2, True) for y in (k, v))
    real = None
    if kinds is _MASKS and b.rng.random() < 0.6:
        k, real = _with_padding(b, k, b.anchors if kind == "sliced" else b.joined)
    swapped = b.node("Transpose", k, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    scores = b.node("Mul", b.node("MatMul", q, swapped), b.number(1.3))
    if b.rng.random() < 0.25:  # a soft cap, which hides the pattern
        scores = b.node("Tanh", scores)
    visible = None if kind in ("none", "sliced") else _visible(b, b.joined, kind)
    hidden = b.number(b.rng.choice([-np.inf, np.finfo(np.float32).min, -1e9, -1e4]))
    if real:
        scores = b.node("Where", real, scores, hidden)
    if visible and b.rng.random() < 0.5:
        scores = b.node("Where", visible, scores, hidden)
    elif visible:
        scores = b.node("Add", scores, b.node("Where", visible, b.number(0), hidden))
    weights = b.node("Softmax", scores, axis=x.rank - 1)
    if real and b.rng.random() < 0.5:
        weights = b.node("Where", b.node("IsNaN", weights), b.number(0), weights)
    attended = b.node("MatMul", weights, v)
    return Value(attended, (*x.axes[:-1], v.axes[-1]))


def attend_to_earlier(b, x, i):
    causal = ("window", "chunks") if b.slides else ("causal", "window", "triangle")
    kinds = causal if b.anchors is None else ("anchors", "sliced")
    return attend(b, x, i, kinds)


ROW_WISE = [unary, with_constant, binary, select, transpose, unsqueeze, expand, fold, unfold]
ROW_WISE += [fold, unfold, apart, with_summary, attend_to_earlier, attend_to_earlier]
ALONG_AXIS = [linear, linear, reduce, any_row, softmax, layer_norm, scan, window, pick, pad, shift]
ALONG_AXIS += [convolve, stack, scramble, by_position, by_length]
ANY = [
    *ROW_WISE,
    *ALONG_AXIS,
    one_side,
    attend,
    attend,
    attend,
    convolve_rows,
    frames,
    recur,
    masked_pool,
    look_up,
]
