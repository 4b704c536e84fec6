"""ONNX Runtime's GroupQueryAttention with no past, in the operators that it fuses.

`recognise_attention` and `fuse_rotary` then find them, as they would in any export.
"""

from ..ir import dims, views
from ..ir.attributes import Note
from ..ir.build import build, cast, op
from ..ir.constants import as_list, integers, iota, scalar
from ..ir.graph import FLOAT, INT64, Node, Tensor
from ..ir.marks import window, with_length
from ..ir.stage import Stage
from .respell import Result, pieces, spelling
from .respell_fused import has_rows, hide_unless, with_heads, without_heads

_LAST_KEYS, _TOTAL, _COS, _SIN, _BIAS, _SINKS = 5, 6, 7, 8, 10, 11
_INPUTS = {0, 1, 2, _LAST_KEYS, _TOTAL, _COS, _SIN, _BIAS, _SINKS}
_PASTS = {3, 4}
_ATTRIBUTES = {"num_heads", "kv_num_heads", "scale", "softcap", "smooth_softmax"}
_ATTRIBUTES |= {"do_rotary", "rotary_interleaved", "local_window_size", "sliding_window_cache"}
_DEFAULTS = {"causal": 1, "k_quant_type": b"NONE", "v_quant_type": b"NONE", "qk_output": 0}


@spelling("com.microsoft::GroupQueryAttention")
def _in_a_growing_cache(node: Node) -> Result:
    """Anywhere else its rows mix all the same, and its own kernel does well."""
    has_buffers = bool(node.attrs.get("sliding_window_cache"))  # the first call reads none of them
    known = _INPUTS | (_PASTS if has_buffers else set())
    others = [x for index, x in enumerate(node.inputs) if index not in known]
    special = [
        name
        for name, value in node.attrs.items()
        if name not in _ATTRIBUTES and not isinstance(name, Note) and _DEFAULTS.get(name) != value
    ]
    x, total = node.operand(0), as_list(node.optional(_TOTAL))
    if any(map(has_rows, others)) or special or node.output_count > 3:
        return None
    if not x.reads(Stage.OLD_ROWS) or not total or node.attrs.get("local_window_size") == 0:
        return None
    node.graph.lengths.equate(total[0], x.shape[1])  # any other total tells of a past
    spelled = grouped(node)
    if spelled and has_buffers:
        spelled[1:] = build(node.graph, node.op, node.inputs, node.attrs, node.output_count)[1:]
    return spelled


def grouped(node: Node) -> list[Tensor] | None:
    attrs, graph, dtype = node.attrs, node.graph, node.operand(0).dtype
    heads, shared = attrs["num_heads"], attrs["kv_num_heads"]
    qkv, counts = [x for x in node.inputs[:3] if x], (heads, shared, shared)
    if qkv[0].rank != 3 or not isinstance(columns := qkv[0].shape[2], int):
        return None
    width = columns // (heads if len(qkv) == 3 else sum(counts))
    qkv = qkv if len(qkv) == 3 else pieces(qkv[0], 2, [width * count for count in counts])
    q, k, v = map(with_heads, qkv, counts)
    if attrs.get("do_rotary"):
        q, k = _rotated(node, q), _rotated(node, k)
    keys, values = (views.repeat(x, 1, shared, heads // shared) for x in (k, v))
    scores = op("MatMul", q, views.transpose(keys, (0, 1, 3, 2)))
    scores = op("Mul", scores, scalar(graph, attrs.get("scale") or width**-0.5, FLOAT))
    if cap := attrs.get("softcap"):
        limit = scalar(graph, cap, FLOAT)
        scores = op("Mul", op("Tanh", op("Div", scores, limit)), limit)
    if bias := node.optional(_BIAS):
        scores = op("Add", scores, cast(bias, FLOAT))
    weights = _softmax(node, op("Add", scores, hide_unless(_visible(node))))
    results = without_heads(op("MatMul", weights, values)), k, v
    return [cast(x, dtype) for x in results[: node.output_count]]


def _visible(node: Node) -> Tensor:
    """A row sees the keys up to its own, within any window, but not the padding at the end."""
    graph, rows = node.graph, node.operand(0).shape[1]
    key = views.reshape(iota(graph, 0, rows), (1, 1, 1, rows))
    row = views.reshape(key, (1, 1, rows, 1))
    visible = op("LessOrEqual", key, row)
    if (reach := node.attrs.get("local_window_size", -1)) > 0:
        visible = op("And", visible, op("Greater", key, op("Sub", row, integers(graph, reach))))
    if last := node.optional(_LAST_KEYS):
        last = views.reshape(cast(last, INT64), (dims.product(last.shape), 1, 1, 1))
        visible = op("And", visible, op("LessOrEqual", key, last))
    return visible


def _softmax(node: Node, scores: Tensor) -> Tensor:
    sinks = node.optional(_SINKS)
    if sinks is None and node.attrs.get("smooth_softmax") != 1:
        return op("Softmax", scores, axis=-1)
    sinks = cast(sinks, FLOAT) if sinks else scalar(node.graph, 0, FLOAT)
    sinks = views.reshape(sinks, (1, dims.product(sinks.shape), 1, 1))
    joined = views.concat([scores, views.broadcast(sinks, with_length(scores.shape, 3, 1))], 3)
    return views.slice_(op("Softmax", joined, axis=-1), window(3, 0, scores.shape[3]))


def _rotated(node: Node, x: Tensor) -> Tensor:
    """The first entries of each head turn by their row's angles, in pairs or as two halves."""
    half, rows = node.operand(_COS).shape[1], x.shape[2]
    at = iota(node.graph, 0, rows)
    cos, sin = (cast(op("Gather", node.operand(index), at), FLOAT) for index in (_COS, _SIN))
    turning, rest = pieces(x, 3, [2 * half, x.shape[3] - 2 * half])
    if node.attrs.get("rotary_interleaved"):
        a, b = pieces(views.reshape(turning, (*x.shape[:3], half, 2)), 4, [1, 1])
        cos, sin = (views.reshape(table, (rows, half, 1)) for table in (cos, sin))
    else:
        a, b = pieces(turning, 3, [half, half])
    first = op("Sub", op("Mul", a, cos), op("Mul", b, sin))
    second = op("Add", op("Mul", a, sin), op("Mul", b, cos))
    turned = views.reshape(views.concat([first, second], a.rank - 1), turning.shape)
    return views.concat([turned, rest], 3)
