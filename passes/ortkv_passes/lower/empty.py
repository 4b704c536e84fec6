"""Keeps tiles with no rows from kernels that refuse them, or abort the process.

The original never shows them one, since it has anchors and queries together.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial

from ..ir import dims, views
from ..ir.build import carriers, cast, op, remake, row_labels
from ..ir.constants import as_list, integers
from ..ir.dims import Atom, Dim
from ..ir.graph import FLOAT, Node, Tensor
from ..ir.marks import window, with_length
from ..ir.rewrite import Rewrite
from ..ir.topology import Topology
from ..ops.attention.neutral import ATTENTION
from ..program import Program
from ..rules.recurrences import RECURRENCES, recurrence

# The rules' test tries every other operator on no rows.
_NEED_ROWS = {
    *RECURRENCES,
    *("Conv", "ConvInteger", "ConvTranspose", "QLinearConv", "com.microsoft::FusedConv"),
    *("AveragePool", "LpPool", "MaxPool", "com.microsoft::QLinearAveragePool"),
    *("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "GroupNormalization"),
    *("Attention", "SoftmaxCrossEntropyLoss"),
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
        whole[_kind(node)].update(length for length, _, _ in _row_axes(node))
    never_zero = _never_zero(program)

    def visit(_: Node, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        node = outputs[0].node
        axes = [a for a in _row_axes(node) if _may_be_zero(a[0], whole[_kind(node)], never_zero)]
        return _padded(node, axes) if axes and len(outputs) == node.output_count else outputs

    return program.rewritten(lambda roots: Rewrite().run(roots, visit))


def _kind(node: Node) -> str:
    """One recurrence may have been lowered to another."""
    return "recurrence" if node.op in RECURRENCES else node.op


def _never_zero(program: Program) -> list[Atom]:
    """`prime` refuses empty anchors. A chunk has a row, as has a step that cannot end a stream."""
    step = None if program.stream and program.stream.ends else program.rows.new
    lengths: list[Dim | None] = [*program.chunk_rows]
    for spec in program.inputs:
        lengths.append(step if spec.role == "grow" else spec.chunked_rows)
        if spec.anchors and spec.role != "grow":
            lengths += spec.anchors.known_shape or ()
    return [atom for n in lengths if n and (atom := dims.as_atom(n))]


def _row_axes(node: Node) -> Iterator[tuple[Dim, Places, Places]]:
    """Each length that tiling may have changed, with its places in the inputs and the outputs."""
    if not needs_rows(node):
        return
    yield from (_axis(node, label) for label in row_labels(node))
    if found := recurrence(node):  # The last state is then wrong, and a guard says so.
        index, axis = next(iter(found.rows.items()))
        yield node.operand(index).shape[axis], [*found.rows.items()], [*found.results.items()]


def _axis(node: Node, label: Hashable) -> tuple[Dim, Places, Places]:
    assert node.axes is not None
    results = [(i, list(labels).index(label)) for i, labels in enumerate(node.axes.outputs)]
    length = node.outputs[0].shape[results[0][1]]
    inputs = [(i, a) for i, a in carriers(node, label) if node.operand(i).shape[a] == length]
    return length, inputs, results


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


def pad_empty_batches(program: Program) -> Program:
    """Fused attention needs a batch and a head, which a slice of the inputs' rows may not leave.

    Attention(q, k, v)  ->  slice(Attention(concat(q, zeros), ...), 0:n)
    """

    def padded(x: Tensor) -> Tensor | None:
        if x.op != ATTENTION or x.node.axes is None:
            return None
        labels = zip(x.node.axes.outputs[0][:2], x.shape, strict=False)
        axes = [_axis(x.node, label) for label, n in labels if label and is_cut_short(n)]
        return _padded(x.node, axes)[0] if axes else None

    return program.replacing(padded)


def pad_empty_softmaxes(program: Program) -> Program:
    """WebGPU's Softmax refuses a step of a stream in which no row becomes final.

    Softmax(x)  ->  slice(Softmax(concat(x, zeros(max(1 - n, 0)))), 0:n)
    """
    may_be_zero = partial(_may_be_zero, whole=set(), never_zero=_never_zero(program))

    def padded(x: Tensor) -> Tensor | None:
        if x.op not in ("Softmax", ATTENTION) or x.node.axes is None:
            return None
        axes = [_axis(x.node, label) for label in x.node.axes.outputs[0] if label]
        if x.op == ATTENTION:
            keys = x.node.operand(1).shape[2]
            places = [
                (i, a) for i, a in carriers(x.node, "key") if x.node.operand(i).shape[a] == keys
            ]
            axes.append((keys, places, []))
        axes = [a for a in axes if program.graph.lengths.on_queries(a[0]) and may_be_zero(a[0])]
        return _padded(x.node, axes)[0] if axes else None

    return (
        program.replacing(padded)
        if program.stream and program.target.softmax_needs_rows
        else program
    )


def count_axes_from_the_front(program: Program) -> Program:
    """In a step with no rows, onnxruntime-web's reductions ignore a negative axis.

    ReduceSum(x, [-1])  ->  ReduceSum(x, [2])
    """

    def counted(x: Tensor) -> Tensor | None:
        if not x.op.startswith("Reduce") or x.source.known_shape is None:
            return None
        given, attrs = x.node.optional(1), x.node.attrs
        axes = dims.static((as_list(given) if given else attrs.get("axes")) or ())
        if not axes or min(axes) >= 0:
            return None
        front = tuple(axis % x.source.rank for axis in axes)
        if given:
            return op(x.op, x.source, integers(x.graph, front), **attrs)
        return op(x.op, x.source, **{**attrs, "axes": front})

    return program.replacing(counted) if program.stream else program


def is_cut_short(length: Dim) -> bool:
    """It is 0 for the shortest inputs. A count of windows is too, but no model runs on none."""
    ones = dict.fromkeys(dims.leaves(length), 1)
    counts_windows = any(atom.kind == "div" for atoms, _ in dims.terms(length) for atom in atoms)
    return dims.nonnegative(-dims.substitute(length, ones)) and not counts_windows


def pad_empty_convolutions(program: Program) -> Program:
    """ONNX Runtime refuses a convolution that gives no rows, as of a first step's old ones.

    Conv(tile)  ->  slice(Conv(tile, pads + 1), all but the last row)
    """
    originals = (node.outputs[0] for node in Topology(program.original).nodes if node.op == "Conv")
    whole = {length for x in originals for length in (x.known_shape or ())[2:]}
    may_be_zero = partial(_may_be_zero, whole=whole, never_zero=_never_zero(program))
    return program.replacing(partial(_with_spare_rows, may_be_zero))


def _with_spare_rows(may_be_zero: Callable[[Dim], bool], x: Tensor) -> Tensor | None:
    attrs = x.node.attrs
    if x.op != "Conv" or attrs.get("auto_pad", b"NOTSET") != b"NOTSET":
        return None
    axes = [axis for axis, dim in enumerate(x.known_shape or ()) if axis > 1 and may_be_zero(dim)]
    if not axes or max(attrs.get("strides", ()), default=1) > 1:  # Tiles have a stride of 1.
        return None
    count = x.rank - 2
    pads = list(attrs.get("pads", (0,) * 2 * count))
    if x.node.operand(1).shape[2:] == (1,) * count and not any(pads):
        return None  # WebGPU would ignore the padding, so `pad_empty_tiles` adds the row.
    for axis in axes:
        pads[count + axis - 2] += 1
    result = op("Conv", *x.node.inputs, **{**attrs, "pads": tuple(pads)})
    for axis in axes:
        result = views.slice_(result, window(axis, 0, x.shape[axis]))
    return result
