"""The ONNX graphs of fitting: all the work that grows with the sample's rows.

Tensors are float32, and start with the cache's batch B and key heads H. `queries` and `results`
are as in `Examples`. `bias` is [B, H, readers, n], and includes the log-counts.
"""

from collections.abc import Callable

from ortkv._builder import Builder, Value

RANKS = {"queries": 5, "results": 5, "keys": 4, "values": 4, "bias": 4}
Product = Callable[..., dict[str, tuple[Value, int]]]
"""Takes a builder and inputs named as in RANKS. Returns outputs by name, with their ranks."""
_FAINTEST = 1e-12  # A product of two smaller shares could be subnormal, which is very slow.


def attend(
    op: Builder, queries: Value, keys: Value, values: Value, bias: Value
) -> dict[str, tuple[Value, int]]:
    results = _shares(op, queries, keys, bias) @ values
    return {"results": (op.Reshape(results, op.shape(op.Shape(queries, end=4), -1)), 5)}


def attend_natively(
    op: Builder, queries: Value, keys: Value, values: Value, bias: Value
) -> dict[str, tuple[Value, int]]:
    """As `attend`, with no score matrix."""
    batch, rows = op.length(queries, 0), op.length(queries, 3)
    by_head = op.Reshape(queries, op.shape(batch, -1, op.Shape(queries, start=3)))
    results = op.CachedAttention(
        op.Transpose(by_head, perm=[0, 2, 1, 3]),
        keys,
        values,
        op.Reshape(bias, op.shape(batch, -1, 1, op.length(bias, 3))),
        scale=1.0,
        domain="ortkv",
    )
    shape = op.shape(op.Shape(queries, end=3), rows, -1)
    return {"results": (op.Reshape(op.Transpose(results, perm=[0, 2, 1, 3]), shape), 5)}


def normal_equations(
    op: Builder, queries: Value, results: Value, keys: Value, values: Value, bias: Value
) -> dict[str, tuple[Value, int]]:
    """`gram @ change = right` gives the change of the values that leaves the least error."""
    shares = _shares(op, queries, keys, bias)
    turned = _turned(op, shares)
    right = turned @ (_flat(op, results) - shares @ values)
    return {"gram": (turned @ shares, 4), "right": (right, 4)}


def gradients(
    op: Builder, queries: Value, results: Value, keys: Value, values: Value, bias: Value
) -> dict[str, tuple[Value, int]]:
    """Of half the squared error, by the keys and by the log-counts."""
    shares = _shares(op, queries, keys, bias)
    answers = shares @ values
    errors = answers - _flat(op, results)
    by_score = shares * (errors @ _turned(op, values) - op.ReduceSum(errors * answers, [3]))
    return {
        "keys": (_turned(op, by_score) @ _flat(op, queries), 4),
        "log_counts": (op.ReduceSum(by_score, [2], keepdims=0), 3),
    }


def squared_error(
    op: Builder, queries: Value, results: Value, keys: Value, values: Value, bias: Value
) -> dict[str, tuple[Value, int]]:
    errors = _shares(op, queries, keys, bias) @ values - _flat(op, results)
    return {"error": (op.ReduceSum(errors * errors, [2, 3], keepdims=0), 2)}


def _shares(op: Builder, queries: Value, keys: Value, bias: Value) -> Value:
    """[B, H, readers * rows, n]"""
    scores = _flat(op, queries) @ _turned(op, keys)
    scores = op.Reshape(scores, op.shape(op.Shape(queries, end=4), -1)) + op.Unsqueeze(bias, [3])
    return op.Max(op.Softmax(_flat(op, scores), axis=3), _FAINTEST)


def _flat(op: Builder, x: Value) -> Value:
    return op.Reshape(x, op.shape(0, 0, -1, op.length(x, 4)))


def _turned(op: Builder, x: Value) -> Value:
    return op.Transpose(x, perm=[0, 1, 3, 2])
