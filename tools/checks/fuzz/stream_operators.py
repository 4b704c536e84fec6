"""Random steps on a signal `[batch, CHANNELS, time]`. Each takes the builder and a tensor's name.

Each returns the name of another such signal, of any length.
"""

import numpy as np
import onnx
from onnx import TensorProto

from tools.checks.fuzz.random_graphs import END

CHANNELS = 4


def _time(b, x, axis=2):
    return b.node("Gather", b.node("Shape", x), b.constant([axis]))


def _cut(b, x, start, stop, step=1):
    stop = stop if isinstance(stop, str) else b.constant([stop])
    return b.node("Slice", x, b.constant([start]), stop, b.constant([2]), b.constant([step]))


def _window(b, dilates=True):
    size, dilation = b.rng.randint(1, 4), b.rng.choice([1, 1, 2, 3]) if dilates else 1
    attrs = {"kernel_shape": [size], "strides": [b.rng.choice([1, 1, 1, 2, 3])]}
    return size, attrs | ({"dilations": [dilation]} if dilation > 1 else {})


def pointwise(b, x):
    return b.node("Tanh", b.node("Conv", x, b.weight(CHANNELS, CHANNELS, 1), b.weight(CHANNELS)))


def convolve(b, x):
    (size, attrs), group = _window(b), b.rng.choice([1, 2])
    if b.rng.random() < 0.2 and "dilations" not in attrs and attrs["strides"] == [1]:
        attrs["auto_pad"] = b.rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        attrs["pads"] = [b.rng.randint(0, 5), b.rng.choice([0, 0, 1, 4])]
    kernel = b.weight(CHANNELS, CHANNELS // group, size)
    return b.node("Tanh", b.node("Conv", x, kernel, b.weight(CHANNELS), group=group, **attrs))


def convolve_in_two_dimensions(b, x):
    image = b.node("Transpose", b.node("Unsqueeze", x, b.constant([1])), perm=[0, 1, 3, 2])
    pads, strides = [b.rng.randint(0, 2), 1, b.rng.randint(0, 1), 1], [b.rng.randint(1, 2), 2]
    result = b.node("Conv", image, b.weight(2, 1, 2, 3), pads=pads, strides=strides)
    return b.node(
        "Reshape", b.node("Transpose", result, perm=[0, 1, 3, 2]), b.constant([0, CHANNELS, -1])
    )


def pool(b, x):
    op = b.rng.choice(["MaxPool", "AveragePool", "LpPool"])
    size, attrs = _window(b, dilates=op == "MaxPool")
    attrs["pads"] = [b.rng.randrange(size), b.rng.randrange(size)]
    if "dilations" in attrs:  # or a window may hold padding alone
        attrs["pads"] = [0, 0]
    if op != "LpPool":
        attrs["ceil_mode"] = int(b.rng.random() < 0.3)
    if op == "AveragePool" and not attrs["ceil_mode"]:
        attrs["count_include_pad"] = b.rng.randint(0, 1)
    return b.node(op, x, **attrs)


def spread(b, x):
    size, attrs = _window(b)
    attrs["pads"] = [b.rng.randint(0, 2), b.rng.randint(0, 2)]
    attrs["output_padding"] = [b.rng.randrange(attrs["strides"][0])]
    kernel = b.weight(CHANNELS, CHANNELS, size)
    return b.node("Tanh", b.node("ConvTranspose", x, kernel, b.weight(CHANNELS), **attrs))


def resize(b, x):
    mode, scale = b.rng.choice(["nearest", "linear"]), b.rng.choice([2, 2, 3, 4, 0.5, 1.5])
    attrs = {
        "coordinate_transformation_mode": b.rng.choice(["half_pixel", "asymmetric"]),
        "nearest_mode": b.rng.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    }
    if mode == "nearest" and scale in (3, 1.5):  # whose ties float32 breaks either way
        scale = 2
    return b.node("Resize", x, "", b.constant([1, 1, scale], np.float32), mode=mode, **attrs)


def pad(b, x):
    mode = b.rng.choice(["constant", "edge", "reflect", *["wrap"] * (b.opset > 18)])
    before = 0 if mode == "wrap" else b.rng.randint(0, 3)
    return b.node("Pad", x, b.constant([0, 0, before, 0, 0, b.rng.randint(0, 3)]), mode=mode)


def pad_to_whole_frames(b, x):
    """As EnCodec does, in floats."""
    length, size = _time(b, x), b.rng.randint(2, 4)
    frames = b.node("Ceil", b.node("Div", b.node("Cast", length, to=1), b.number(size)))
    whole = b.node("Mul", b.node("Cast", frames, to=TensorProto.INT64), b.constant(size))
    pads = b.node("Concat", b.constant([0, 0, 1, 0, 0]), b.node("Sub", whole, length), axis=0)
    padded = b.node("Pad", x, pads, mode=b.rng.choice(["constant", "edge", "reflect"]))
    return b.node("Conv", padded, b.weight(CHANNELS, CHANNELS, size + 1), strides=[size])


def use_the_ends(b, x):
    """Padding by concatenation, or every row less the first."""
    start = b.rng.randint(0, 2)
    first, last = _cut(b, x, start, start + b.rng.randint(1, 2)), _cut(b, x, -2, END)
    if b.rng.random() < 0.3:
        return b.node("Sub", x, b.node("Tanh", _cut(b, x, start, start + 1)))
    parts = b.rng.choice([[first, x], [x, last], [first, x, last], [x, first]])
    return b.node("Concat", *parts, axis=2)


def interpolate(b, x):
    """Linear, as PyTorch's exporter writes it out."""
    scale, length = b.rng.randint(2, 5), b.node("Squeeze", _time(b, x))
    rows = b.node("Range", b.constant(0), b.node("Mul", length, b.constant(scale)), b.constant(1))
    places = b.node("Add", b.node("Cast", rows, to=1), b.number(0.5))
    places = b.node("Sub", b.node("Mul", places, b.number(1 / scale)), b.number(0.5))
    places = b.node("Clip", places, b.number(0))
    low, last = b.node("Cast", places, to=TensorProto.INT64), b.node("Sub", length, b.constant(1))
    high = b.node("Min", b.node("Add", low, b.constant(1)), last)
    before, after = (b.node("Gather", x, index, axis=2) for index in (low, high))
    share = b.node("Sub", places, b.node("Cast", low, to=1))
    return b.node("Add", before, b.node("Mul", b.node("Sub", after, before), share))


def shuffle_an_image(b, x):
    if b.rng.random() < 0.5:
        image = b.node("DepthToSpace", b.node("Unsqueeze", x, b.constant([2])), blocksize=2)
    else:
        even = b.node("Mul", b.node("Div", _time(b, x), b.constant(2)), b.constant(2))
        image = b.node("Unsqueeze", _cut(b, x, 0, even), b.constant([1]))
        image = b.node("Slice", image, b.constant([0]), b.constant([2]), b.constant([2]))
        return b.node("Squeeze", b.node("SpaceToDepth", image, blocksize=2), b.constant([2]))
    return b.node("Conv", b.node("Squeeze", image, b.constant([1])), b.weight(CHANNELS, 2, 1))


def crop(b, x):
    return _cut(b, x, b.rng.randint(0, 2), b.rng.choice([END, -1, -2]), b.rng.choice([1, 1, 2, 3]))


def shuffle(b, x):
    """Channels become time, as in a pixel shuffle, or time becomes channels."""
    if b.rng.random() < 0.5:
        wide, shape = b.node("Conv", x, b.weight(2 * CHANNELS, CHANNELS, 1)), [0, -1, CHANNELS]
        return b.node(
            "Transpose", b.node("Reshape", _rows_first(b, wide), b.constant(shape)), perm=[0, 2, 1]
        )
    even = b.node("Mul", b.node("Div", _time(b, x), b.constant(2)), b.constant(2))
    pairs = b.node(
        "Reshape", _rows_first(b, _cut(b, x, 0, even)), b.constant([0, -1, 2 * CHANNELS])
    )
    return _rows_first(b, b.node("MatMul", pairs, b.weight(2 * CHANNELS, CHANNELS)))


def _rows_first(b, x):
    return b.node("Transpose", x, perm=[0, 2, 1])


def repeat_rows(b, x):
    copies = b.node("Expand", b.node("Unsqueeze", x, b.constant([3])), b.constant([1, 1, 1, 2]))
    return b.node("Reshape", copies, b.constant([0, 0, -1]))


def fold_the_batch(b, x):
    flat = b.node("Reshape", _rows_first(b, x), b.constant([-1, CHANNELS]))
    mixed = b.node("Gemm", flat, b.weight(CHANNELS, CHANNELS), b.weight(CHANNELS))
    return _rows_first(
        b, b.node("Reshape", b.node("Tanh", mixed), b.node("Shape", _rows_first(b, x)))
    )


def frame(b, x):
    """Overlapping frames by an STFT or a gather, and perhaps their overlap-add."""
    hop, first = b.rng.randint(1, 3), b.node("Gather", x, b.constant(0), axis=1)
    if b.rng.random() < 0.5:
        spectra = b.node(
            "STFT", b.node("Unsqueeze", first, b.constant([2])), b.constant(hop), b.weight(4)
        )
        frames = b.node("MatMul", b.node("Reshape", spectra, b.constant([0, 0, 6])), b.weight(6, 4))
    else:
        last = b.node("Squeeze", b.node("Sub", _time(b, x), b.constant(3)))
        starts = b.node(
            "Unsqueeze", b.node("Range", b.constant(0), last, b.constant(hop)), b.constant([1])
        )
        frames = b.node("Gather", first, b.node("Add", starts, b.constant([[0, 1, 2, 3]])), axis=1)
    frames = _rows_first(b, b.node("Tanh", frames))
    if b.rng.random() < 0.5:
        return frames
    length = b.node("Add", b.node("Mul", _time(b, frames), b.constant(hop)), b.constant(4 - hop))
    size = b.node("Concat", b.constant([1]), length, axis=0)
    signal = b.node("Col2Im", frames, size, b.constant([1, 4]), strides=[1, hop])
    return b.node("Conv", b.node("Squeeze", signal, b.constant([2])), b.weight(CHANNELS, 1, 1))


def recur(b, x):
    op, gates = b.rng.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    weights = [b.weight(1, gates * CHANNELS, CHANNELS) for _ in range(2)]
    rows = b.node(op, b.node("Transpose", x, perm=[2, 0, 1]), *weights, hidden_size=CHANNELS)
    return b.node("Transpose", b.node("Squeeze", rows, b.constant([1])), perm=[1, 2, 0])


def scan(b, x):
    """A gated sum, whose gate may wait for later rows."""
    body = onnx.parser.parse_graph("""turn (float[] s, float[] g, float[] r)
        => (float[] n, float[] y) { kept = Mul(s, g)  n = Add(kept, r)  y = Sin(n) }""")
    ahead = b.rng.randint(0, 2)
    gate = b.node("Sigmoid", b.node("MaxPool", x, kernel_shape=[ahead + 1], pads=[0, ahead]))
    first = b.node(
        "Expand",
        b.weight(CHANNELS),
        b.node("Slice", b.node("Shape", x), *map(b.constant, ([0], [2]))),
    )
    axes = {"num_scan_inputs": 2, "scan_input_axes": [2, -1], "scan_output_axes": [2]}
    return b.node("Scan", first, gate, x, outputs=2, body=body, **axes)[1]


def _positions(b, x):
    return b.node("Range", b.constant(0), b.node("Squeeze", _time(b, x)), b.constant(1))


def running_mean(b, x):
    totals = b.node("CumSum", x, b.constant(2), exclusive=b.rng.randint(0, 1))
    return b.node("Div", totals, b.node("Add", b.node("Cast", _positions(b, x), to=1), b.number(1)))


def attend(b, x):
    columns = _positions(b, x)
    rows, size = b.node("Unsqueeze", columns, b.constant([1])), b.rng.choice([1, 1, 2, 3])
    if size > 1:  # in chunks
        rows, columns = (b.node("Div", n, b.constant(size)) for n in (rows, columns))
    ahead = b.node("Add", rows, b.constant(b.rng.choice([0, 0, 1])))
    shown = b.node("LessOrEqual", columns, ahead)
    if b.rng.random() < 0.85:
        back = b.node("Less", b.node("Sub", rows, columns), b.constant(b.rng.randint(1, 4)))
        shown = b.node("And", shown, back)
    q, v = (b.node("MatMul", _rows_first(b, x), b.weight(CHANNELS, CHANNELS)) for _ in range(2))
    scores, hidden = b.node("MatMul", q, x), b.number(b.rng.choice([-np.inf, -3e38]))
    if b.rng.random() < 0.5:
        scores = b.node("Where", shown, scores, hidden)
    else:
        scores = b.node("Add", scores, b.node("Where", shown, b.number(0), hidden))
    return _rows_first(b, b.node("Tanh", b.node("MatMul", b.node("Softmax", scores, axis=2), v)))


def residual(b, x):
    """A branch of the same rate, and of another delay. Both are cut to the shorter."""
    kernel, pads = b.weight(CHANNELS, CHANNELS, 3), [b.rng.randint(0, 3), b.rng.randint(0, 2)]
    branch = b.node("Conv", b.rng.choice([pointwise, recur, scan, attend])(b, x), kernel, pads=pads)
    if b.rng.random() < 0.3:  # down and up again
        coarse = b.node("Conv", branch, b.weight(CHANNELS, CHANNELS, 2), strides=[2])
        branch = b.node("ConvTranspose", coarse, b.weight(CHANNELS, CHANNELS, 2), strides=[2])
    shorter = b.node("Min", _time(b, x), _time(b, branch))
    return b.node("Tanh", b.node("Add", _cut(b, x, 0, shorter), _cut(b, branch, 0, shorter)))


def after_the_anchors(b, x):
    """A prompt comes first, or its mean is added to every row."""
    if b.rng.random() < 0.5:
        return b.node("Concat", "a", x, axis=2)
    return b.node("Add", x, b.reduce("ReduceMean", "a", [2]))


STEPS = [
    *(pointwise, convolve, convolve, convolve_in_two_dimensions, pool, spread, resize, pad, pad),
    *(pad_to_whole_frames, crop, shuffle, repeat_rows, fold_the_batch, frame, recur),
    *(use_the_ends, interpolate, shuffle_an_image, scan),
    *(running_mean, attend, residual, residual, after_the_anchors),
]
