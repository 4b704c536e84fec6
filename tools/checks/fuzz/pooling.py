"""Random steps in which rows meet through a sum. They are given an axis of rows."""

from tools.checks.fuzz.random_graphs import Value, fixed, replaced

_REDUCTIONS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Sum", "SumSquare"]


def against_summary(b, x, i):
    axes = sorted({i, b.rng.randrange(x.rank)} if b.rng.random() < 0.3 else {i})
    summary = b.node("Sin", b.reduce(f"Reduce{b.rng.choice(_REDUCTIONS)}", x, axes))
    return Value(b.node(b.rng.choice(["Add", "Mul"]), x, summary), x.axes)


def standardise(b, x, i):
    centred = b.node("Sub", x, b.reduce("ReduceMean", x, [i]))
    squares = b.node(*b.rng.choice([("Mul", centred, centred), ("Pow", centred, b.number(2))]))
    variance = b.reduce(b.rng.choice(["ReduceMean", "ReduceSum"]), squares, [i])
    return Value(
        b.node("Div", centred, b.node("Sqrt", b.node("Add", variance, b.number(0.5)))), x.axes
    )


def instance_norm(b, x, i):
    if i < 2 or (size := x.axes[1].size) is None or x.axes[0].rows or x.axes[1].rows:
        return None
    return Value(
        b.node("InstanceNormalization", x, b.weight(size), b.weight(size), epsilon=0.5), x.axes
    )


def weighted_mean(b, x, i):
    weights = b.node("Sigmoid", x)
    if b.rng.random() < 0.5:
        weights = b.node("Softmax", x, axis=i)
    shares = b.node("Div", weights, b.reduce("ReduceSum", weights, [i]))
    terms = b.node("Mul", shares, x) if b.rng.random() < 0.5 else shares
    return Value(b.node("Sub", x, b.reduce("ReduceSum", terms, [i])), x.axes)


def _swapped(b, name, rank):
    return b.node("Transpose", name, perm=[*range(rank - 2), rank - 1, rank - 2])


def through_slices(b, x, i):
    """Rows are summed into a few slices, by weights or by attention, and read them again."""
    if i != x.rank - 2 or (width := x.axes[-1].size) is None or x.axes[-1].rows:
        return None
    weights = b.node("Softmax", b.node("MatMul", x, b.weight(width, 2)), axis=x.rank - 1)
    if b.rng.random() < 0.5:
        norm = b.node("Add", b.reduce("ReduceSum", weights, [i]), b.number(0.01))
        gathering = _swapped(b, b.node("Div", weights, norm), x.rank)
    else:
        scores = b.node("MatMul", b.weight(2, width), _swapped(b, x, x.rank))
        gathering = b.node("Softmax", scores, axis=x.rank - 1)
    slices = b.node("Tanh", b.node("MatMul", gathering, x))
    if b.rng.random() < 0.2:
        return Value(slices, replaced(x.axes, i, fixed(2)))
    return Value(b.node("Add", x, b.node("MatMul", weights, slices)), x.axes)


MEETINGS = [against_summary, standardise, instance_norm, weighted_mean, *[through_slices] * 2]
