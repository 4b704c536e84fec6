"""Keys and values to and from the narrow types that a cache may store. See docs/bundle.md.

A row of int8 ends in two more entries, m and e. The others are multiples of m * 2**e.
"""

from ortkv._builder import FLOAT, FLOAT16, INT8, OPSET, Builder, Value

TYPES = {"float16": FLOAT16, "int8": INT8}
_LARGEST, _LEAST_EXPONENT = 127.0, -126.0
_END = 1 << 62
_SLACK = 1e-3  # So that a row which was rounded once keeps its m.


def encoded(op: Builder, x: Value, dtype: str, opset: int = OPSET) -> Value:
    """In int8, a row that is not all finite has an infinite scale, and decodes as NaN."""
    if dtype == "float16":
        return op.Cast(x, to=FLOAT16)
    sizes = op.Abs(x)
    peak = op.ReduceMax(sizes, [-1]) if opset >= OPSET else op.ReduceMax(sizes, axes=[-1])
    step = peak / _LARGEST
    e = op.Max(op.Ceil(op.Log(step / _LARGEST) / op.Log(2.0)), _LEAST_EXPONENT)
    power = op.Pow(2.0, e)
    m = op.Clip(op.Ceil(step / power - _SLACK), 1.0, _LARGEST)
    whole = op.Clip(op.Round(x / (m * power)), -_LARGEST, _LARGEST)
    lost = op.IsNaN(op.ReduceSum(x * 0.0, [-1]))
    parts = op.Where(lost, 0.0, whole), op.Where(lost, _LARGEST, m), op.Where(lost, _LARGEST, e)
    return op.Cast(op.Concat(*parts, axis=-1), to=INT8)


def decoded(op: Builder, x: Value, dtype: str) -> Value:
    wide = op.Cast(x, to=FLOAT)
    if dtype == "float16":
        return wide
    whole, m, e = (op.Slice(wide, [a], [b], [-1]) for a, b in ((0, -2), (-2, -1), (-1, _END)))
    return whole * (m * op.Pow(2.0, e))
