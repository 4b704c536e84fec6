"""Merging: every key joins a kept one, and a group's size is added to its score as a logarithm."""

from ortkv._builder import FLOAT, INT64, Builder, Value
from ortkv._compression.nearest import nearest
from ortkv._compression.tokens import FAR, Tokens

# A round costs n * K distances, and gains the less the denser the keys are.
_DISTANCES_FOR_ROUNDS = 1 << 24
_MOST_ROUNDS = 5


def merge(
    op: Builder, tokens: Tokens, kept: Value, weights: Value, rounds: int | None
) -> tuple[Value, Value, Value]:
    """k-means from the `kept` rows: each group's mean key, mean value and log weight.

    `weights` is [B, H, n], and 0 for padding. A group that is left empty gets the weight -FAR.
    """
    points, metric, count = tokens.centred, tokens.metric, tokens.count

    # In a loop's body, arithmetic on a length from outside it would move to the device.
    leading = tokens.batch_and_heads
    head = op.Reshape(op.count_to(op.ReduceProd(leading)), op.shape(leading, 1))
    first_group = head * op.on_device(count)

    def totals(labels: Value) -> Value:
        zeros = op.Expand(0.0, op.Shape(kept))  # Not shared: OpenVINO scatters in place.
        return op.ScatterElements(zeros, labels, weights, axis=2, reduction="add")

    def means(x: Value, labels: Value, total: Value) -> Value:
        share = weights / op.Max(op.GatherElements(total, labels, axis=2), 1 / FAR)
        # ScatterElements is twice as fast on one axis as on four.
        width = op.length(x, 3)
        places = op.Unsqueeze((first_group + labels) * op.on_device(width), [3]) + op.count_to(
            width
        )
        shape = op.shape(op.Shape(total), width)
        parts = (op.Reshape(t, [-1]) for t in (places, x * op.Unsqueeze(share, [3])))
        sums = op.ScatterElements(op.Expand(0.0, op.ReduceProd(shape)), *parts, reduction="add")
        return op.Reshape(sums, shape)

    def reassign(_: Value, labels: Value) -> list[Value]:
        total = totals(labels)
        return [nearest(op, points, means(points, labels, total), total > 0.0, metric)]

    usable = op.GatherElements(tokens.valid, kept, axis=2)
    labels = nearest(op, points, op.rows(points, kept), usable, metric)
    own = op.Expand(op.count_to(count), op.Shape(kept))
    labels = op.ScatterElements(labels, kept, own, axis=2)
    affordable = op.Min(op.Max(_DISTANCES_FOR_ROUNDS / (tokens.n * count), 1), _MOST_ROUNDS)
    further = op.Where(count < tokens.n, affordable - 1 if rounds is None else [rounds - 1], [0])
    (labels,) = op.loop(further, reassign, [(labels, (INT64, 3))])
    total = totals(labels)
    log_weights = op.Where(total > 0.0, op.Log(op.Max(total, 1 / FAR)), -FAR)
    return means(tokens.keys, labels, total), means(tokens.values, labels, total), log_weights


def weights_of(op: Builder, tokens: Tokens, log_weights: Value | None) -> Value:
    counted = op.Cast(tokens.valid, to=FLOAT)
    return counted if log_weights is None else counted * op.Exp(log_weights)
