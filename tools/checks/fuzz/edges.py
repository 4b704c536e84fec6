"""More random steps, at the edges of arithmetic: NaN, wrapping, near-norms and empty tiles.

They are steps as in `random_operators`.
"""

import numpy as np
from onnx import helper

from tools.checks.fuzz.random_graphs import END, Value, fixed, replaced


def discarded(b, x, _):
    """A branch that is NaN or infinite wherever it is not taken."""
    taken = b.node("Greater", x, b.number(0.31))
    zeroed = b.node("Where", taken, x, b.number(b.rng.choice([0, -1])))
    risky = b.node(b.rng.choice(["Log", "Sqrt", "Reciprocal"]), zeroed)
    return Value(b.node("Where", taken, risky, b.node("Cos", x)), x.axes)


def wrapping(b, x, i):
    """A length or a position in an integer type that it overflows."""
    if b.opset < 12:
        return None
    narrow = [np.int8, np.uint8] * (b.opset >= 14)
    dtype = b.rng.choice([np.int32, np.int32, np.int64, *narrow])
    wide = b.rng.choice([b.length(x.axes[i]), b.positions(x.axes[i], i, x.rank)])
    n = b.node("Cast", wide, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    top = int(np.iinfo(dtype).max)
    for _ in range(b.rng.randint(1, 3)):
        large = b.constant(b.rng.choice([top // 2 - 2, top // 5, top - 3, 3]), dtype)
        n = b.node(b.rng.choice(["Add", "Sub", "Mul"]), n, b.rng.choice([large, large, n]))
    op = b.rng.choice(["Div", "Mod", "Max", "Min", "Greater", "Cast"])
    n = b.node(op, n, to=7) if op == "Cast" else b.node(op, n, b.constant(7, dtype))
    small = b.node("Mod", b.node("Cast", n, to=7), b.constant(11))
    return Value(b.node("Add", x, b.node("Cos", b.node("Cast", small, to=1))), x.axes)


def on_shape(b, x, _):
    """A short program on a tensor's lengths, with constants at the ends of their range."""
    if b.opset < 12:
        return None
    n = b.node("Shape", x)

    def pick(*values):
        return b.constant([b.rng.choice(values)])

    def small():
        return pick(-7, -3, -2, 2, 3, 5)

    def end():
        return pick(-END - 1, -END, -(2**31), -9, -2, -1, 0, 1, 2, 9, 2**31 - 1, END)

    def first():
        return b.node("Gather", n, b.constant(b.rng.choice([0, -1])))

    def counted():
        ends = b.rng.sample([b.node("Mod", first(), b.constant(9)), b.constant(2)], 2)
        return b.node("Range", *ends, b.constant(b.rng.choice([-2, -1, 1, 3])))

    def triangle():
        square = b.node("Add", n, b.node("Unsqueeze", n, b.constant([1])))
        diagonal = b.constant(b.rng.choice([-END, -1, 0, 2, END]))
        return b.reduce(
            "ReduceMax", b.node("Trilu", square, diagonal, upper=b.rng.randint(0, 1)), [0], 0
        )

    replacements = [
        lambda: b.node(b.rng.choice(["Add", "Sub", "Mul", "Div", "Mod"]), n, small()),
        lambda: b.node("Mod", b.node("Sub", n, small()), small(), fmod=1),
        lambda: b.node(b.rng.choice(["Add", "Sub", "Mul", "Min", "Max"]), end(), n),
        lambda: b.node(b.rng.choice(["Neg", "Abs", "Sign"]), n),
        lambda: b.node("Cast", b.node("Cast", n, to=b.rng.choice([2, 3, 6, 9, 12])), to=7),
        lambda: b.node("Where", b.node(b.rng.choice(["Less", "Equal"]), n, small()), small(), n),
    ]
    additions = [
        lambda: b.node("Slice", n, end(), end(), b.constant([0]), pick(-2, -1, 1, 1, 2)),
        lambda: b.node("Slice", n, b.node("Unsqueeze", first(), b.constant([0])), end()),
        counted,
        triangle,
    ]
    for _ in range(b.rng.randint(1, 5)):
        if b.rng.random() < 0.65:
            n = b.rng.choice(replacements)()
        else:
            n = b.node("Concat", n, b.rng.choice(additions)(), axis=0)
    digits = b.node("Cast", b.node("Mod", n, b.constant(11)), to=1)
    return Value(b.node("Add", x, b.reduce("ReduceSum", b.node("Cos", digits), [0])), x.axes)


def backwards(b, x, i):
    """A backward slice, of rows or of a shape, from bounds past either end."""
    start = b.rng.choice([-1, -2, -50, 1, 50])
    stop = b.rng.choice([END, 2**31 - 1, -END, -50])
    of_shape = b.rng.random() < 0.4
    bounds = start, stop, 0 if of_shape else i, b.rng.choice([-1, -2])
    source = b.node("Shape", x) if of_shape else x
    rows = b.node("Slice", source, *(b.constant([n]) for n in bounds))
    total = b.reduce("ReduceSum", b.node("Cast", rows, to=1), [bounds[2]])
    return Value(b.node("Add", x, b.node("Cos", total)), x.axes)


def spelled_norm(b, x, i):
    """A norm from its parts, of which one is often not a norm's."""
    odd = b.rng.choice(["", "", "power", "epsilon", "gain", "shift", "keepdims"])
    i = b.rng.choice([i, x.rank - 1])

    def row(part):
        axis = b.rng.randrange(x.rank) if part == odd else x.rank - 1
        return b.weight(x.axes[axis].size or 1, *[1] * (x.rank - 1 - axis))

    c = b.node("Sub", x, b.reduce("ReduceMean", x, [i])) if b.rng.random() < 0.4 else x
    squares = b.node("Pow", c, b.number(4 if odd == "power" else 2))
    dropped = odd == "keepdims" and x.rank == 2 and x.axes[0].key == x.axes[1].key
    mean = b.reduce("ReduceMean", squares, [i - x.rank], int(not dropped))
    epsilon = b.node("Exp", row("epsilon")) if odd == "epsilon" else b.number(0.1)
    root = b.node("Sqrt", b.node("Add", mean, epsilon))
    normed = b.node("Div", c, root)
    if b.rng.random() < 0.5:
        normed = b.node("Mul", c, b.node("Reciprocal", root))
    return Value(b.node("Add", b.node("Mul", normed, row("gain")), row("shift")), x.axes)


def needs_rows(b, x, _):
    """A kernel that refuses an empty tile, over joined rows that may have lost their first."""
    if x.rank != 3 or x.axes[1] != b.joined or x.axes[0] != b.batch or not x.axes[2].size:
        return None
    size, rows, drops = x.axes[2].size, x, b.anchors is not None and b.rng.random() < 0.6
    if drops:
        rows = b.node("Slice", x, *(b.constant([n]) for n in (1, END, 1)))
    op = b.rng.choice(["GRU", "LSTM", "MaxPool", "AveragePool", "Conv"])
    if op == "Conv":
        turned = b.node("Transpose", rows, perm=[0, 2, 1])
        rows = b.node("Transpose", b.node(op, turned, b.weight(size, size, 1)), perm=[0, 2, 1])
    elif "Pool" in op:
        rows = b.node(op, rows, kernel_shape=[1])
    else:
        weights = (b.weight(1, size * (3 if op == "GRU" else 4), size) for _ in "wr")
        rows = b.node("Squeeze", b.node(op, rows, *weights, hidden_size=size), b.constant([1]))
    if drops:
        rows = b.node("Pad", rows, b.constant([0, 1, 0, 0, 0, 0]))
    return Value(rows, replaced(x.axes, 2, fixed(size)))


ANY = [discarded, wrapping, on_shape, backwards, spelled_norm, needs_rows, needs_rows]
