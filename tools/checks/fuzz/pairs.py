"""More random steps, on every pair of two sets of rows: searches, and what only tiles can do.

They are steps as in `random_operators`.
"""

from tools.checks.fuzz.random_graphs import Value, fixed, replaced


def _gaps(b, x, i):
    """x's rows less another tensor's, which lie on a new axis i + 1. Also returns their axis."""
    if not i < x.rank - 1 < 4 or b.opset < 13:
        return None, None
    keys = [axis.key for axis in replaced(x.axes, i)]
    others = [
        y for y in b.pool if y.rank == x.rank and [a.key for a in replaced(y.axes, i)] == keys
    ]
    other = b.rng.choice(others)
    if b.rng.random() < 0.5:
        other = Value(b.node("Sin", other), other.axes)
    operands = [b.node("Unsqueeze", t, b.constant([axis])) for t, axis in ((x, i + 1), (other, i))]
    return b.node("Sub", *b.rng.sample(operands, 2)), other.axes[i]


def _distances(b, gaps):
    if b.rng.random() < 0.3:
        return b.reduce(b.rng.choice(["ReduceL2", "ReduceSumSquare"]), gaps, [-1], 0)
    squares = b.rng.choice([("Pow", gaps, b.number(2)), ("Mul", gaps, gaps)])
    return b.reduce("ReduceSum", b.node(*squares), [-1], 0)


def _spread(b, x, i, found, count):
    """A result with `count` entries on axis i + 1, as one with x's rank."""
    return Value(b.node("Tanh", found), (*x.axes[: i + 1], fixed(count), *x.axes[i + 1 : -1]))


def nearest(b, x, i):
    gaps, points = _gaps(b, x, i)
    if gaps is None:
        return None
    d, count = _distances(b, gaps), b.rng.randint(1, min(points.size or 2, 3))
    if b.rng.random() < 0.3:
        return _spread(b, x, i, b.reduce("ReduceMin", d, [i + 1]), 1)
    largest = b.rng.randint(0, 1)
    d = b.node("Neg", d) if b.rng.random() < (0.9 if largest else 0.1) else d
    found = b.node("TopK", d, b.constant([count]), outputs=2, axis=i + 1, largest=largest)
    return _spread(b, x, i, found[0], count)


def first_within(b, x, i):
    gaps, points = _gaps(b, x, i)
    if gaps is None:
        return None
    test = b.rng.choice(["Less", "LessOrEqual", "Greater"])
    inside = b.node(test, _distances(b, gaps), b.number(1.2345))
    branches = [b.positions(points, i + 1, x.rank), b.node("Squeeze", b.length(points))]
    marked = b.node("Where", inside, *branches[:: -1 if test == "Greater" else 1])
    found = b.node("TopK", marked, b.constant([1]), outputs=2, axis=i + 1, largest=0)
    return _spread(b, x, i, b.node("Cos", b.node("Cast", b.rng.choice(found), to=1)), 1)


def over_pairs(b, x, i):
    """A function of each pair, reduced over either set of rows or over both."""
    gaps, _ = _gaps(b, x, i)
    if gaps is None:
        return None
    for _ in range(b.rng.randint(1, 3)):
        step = b.rng.choice(["Sin", "Tanh", "Softmax", "MatMul"])
        if step == "Softmax":
            gaps = b.node(step, gaps, axis=b.rng.randrange(x.rank + 1))
        elif step != "MatMul":
            gaps = b.node(step, gaps)
        elif width := x.axes[-1].size:
            gaps = b.node(step, gaps, b.weight(width, width))
    names = ["ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum"]
    result = b.reduce(b.rng.choice(names), gaps, [i + 1], 0)
    if b.rng.random() < 0.4:
        across = b.reduce(b.rng.choice(names), gaps, [i], 0)
        result = b.node("Add", result, b.reduce("ReduceMean", b.node("Cos", across), [i]))
    return Value(b.node("Tanh", result), x.axes)


ANY = [nearest, first_within, over_pairs, over_pairs]
