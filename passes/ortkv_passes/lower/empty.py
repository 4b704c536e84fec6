"""Keeps tiles with no rows from kernels that refuse them, or abort the process.

The original never shows them one, since it has anchors and queries together.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from ..ir import dims, views
from ..ir.build import carriers, cast, op, remake, row_labels
from ..ir.dims import Atom, Dim
from ..ir.graph import FLOAT, Node, Tensor
from ..ir.marks import window, with_length
from ..ir.rewrite import Rewrite
from ..ir.stage import Stage
from ..ir.topology import Topology
from ..program import Program

_RECURRENT = ("GRU", "LSTM", "RNN")
# The rules' test tries every other operator on no rows.
_NEED_ROWS = {
    *_RECURRENT,
    *("Conv", "ConvInteger", "ConvTranspose", "QLinearConv", "com.microsoft::FusedConv"),
    *("AveragePool", "LpPool", "MaxPool", "com.microsoft::QLinearAveragePool"),
    *("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "GroupNormalization"),
    *("Attention", "LinearAttention", "SoftmaxCrossEntropyLoss"),
    *("TfIdfVectorizer", "ai.onnx.ml::FeatureVectorizer"),
}
Places = list[tuple[int, int]]  # of one axis among a node's inputs or outputs: (index, axis)


def needs_rows(node: Node) -> bool:
    """Whether ONNX Runtime's kernel fails on a tensor with no rows."""
    return node.op in _NEED_ROWS or (node.op == "Pad" and node.attrs.get("mode") == b"wrap")


def pad_empty_tiles(program: Program) -> Program:
    """Give such a kernel a row of zeros where it would have none, and drop that row's result.

    GRU(x)  ->  slice(GRU(concat(x, zeros(max(1 - n, 0)))), 0:n)
    """
    whole: dict[str, set[Dim]] = defaultdict(set)
    for node in Topology(program.original).nodes:
        whole[node.op].update(length for length, _, _ in _row_axes(node))
    never_zero = [atom for n in _never_zero(program) if n and (atom := dims.as_atom(n))]

    def visit(_: Node, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        node = outputs[0].node
        axes = [a for a in _row_axes(node) if _may_be_zero(a[0], whole[node.op], never_zero)]
        return _padded(node, axes) if axes and len(outputs) == node.output_count else outputs

    return program.rewritten(lambda roots: Rewrite().run(roots, visit))


def _never_zero(program: Program) -> Iterator[Dim | None]:
    """`prime` refuses empty anchors, and a chunk or a step has a row."""
    for spec in program.inputs:
        yield program.rows.new if spec.role == "grow" else spec.chunked_rows
        if spec.anchors and spec.role != "grow":
            yield from spec.anchors.known_shape or ()


def _row_axes(node: Node) -> Iterator[tuple[Dim, Places, Places]]:
    """Each length that tiling may have changed, with its places in the inputs and the outputs."""
    if not needs_rows(node) or node.axes is None:
        return
    for label in row_labels(node):
        results = [(i, _place(labels, label)) for i, labels in enumerate(node.axes.outputs)]
        length = node.outputs[0].shape[results[0][1]]
        inputs = [(i, a) for i, a in carriers(node, label) if node.operand(i).shape[a] == length]
        yield length, inputs, results
    if node.op in _RECURRENT:  # The last state is then wrong, and a guard says so.
        yield node.operand(0).shape[0], [(0, 0)], [(0, 0)]


def _place(labels: Sequence[Hashable], label: Hashable) -> int:
    return list(labels).index(label)


def _may_be_zero(length: Dim, whole: set[Dim], never_zero: list[Atom]) -> bool:
    """Where none of the lengths that this operator has in the original is."""
    needed = [a for a in dims.leaves(length) if any(dims.substitute(n, {a: 0}) == 0 for n in whole)]
    at_least_one = {atom: dims.of(atom) + 1 for atom in (*never_zero, *needed)}
    return length not in whole and not dims.nonnegative(dims.substitute(length, at_least_one) - 1)


def _padded(node: Node, axes: list[tuple[Dim, Places, Places]]) -> list[Tensor]:
    inputs = list(node.inputs)
    for length, places, _ in axes:
        for index, axis in places:
            x = inputs[index] or node.operand(index)
            shape = with_length(x.shape, axis, dims.maximum(1 - length, 0))
            zeros = cast(views.full(x.graph, 0, FLOAT, shape), x.dtype)  # of strings too
            inputs[index] = views.concat([x, zeros], axis)
    outputs = list(remake(node, inputs))
    for length, _, places in axes:
        for index, axis in places:
            outputs[index] = views.slice_(outputs[index], window(axis, 0, length))
    return outputs


def pad_empty_convolutions(program: Program) -> Program:
    """ONNX Runtime refuses a convolution with no rows, and a first step has no old ones.

    Conv(old)  ->  slice(Conv(old, pads + 1), all but the last row)
    """
    return program.replacing(_with_spare_rows)


def _with_spare_rows(x: Tensor) -> Tensor | None:
    attrs, stage = x.node.attrs, x.graph.lengths.stage
    if x.op != "Conv" or x.on_queries or attrs.get("auto_pad", b"NOTSET") != b"NOTSET":
        return None
    axes = [
        axis
        for axis, dim in enumerate(x.known_shape or ())
        if axis > 1 and stage(dim) is Stage.OLD_ROWS and not dims.nonnegative(dim - 1)
    ]
    if not axes:
        return None
    count = x.rank - 2
    pads = list(attrs.get("pads", (0,) * 2 * count))
    for axis in axes:
        pads[count + axis - 2] += 1
    result = op("Conv", *x.node.inputs, **{**attrs, "pads": tuple(pads)})
    for axis in axes:
        result = views.slice_(result, window(axis, 0, x.shape[axis]))
    return result
