"""Matrix products, and attention."""

from collections.abc import Hashable

from ..ir import dims
from ..ir.axes import Axes, Labels
from ..ir.graph import Node, Tensor
from ..ir.registry import rule
from .labels import aligned, all_but, mixing


def _product(a: Tensor, b: Tensor) -> tuple[Labels, Labels, Labels]:
    batch = list(range(max(a.rank, b.rank, 2) - 2))
    left = [*batch[len(batch) + 2 - a.rank :], "m", "k"] if a.rank > 1 else ["k"]
    right = [*batch[len(batch) + 2 - b.rank :], "k", "n"] if b.rank > 1 else ["k"]
    return left, right, [*batch, *["m"] * (a.rank > 1), *["n"] * (b.rank > 1)]


@rule("MatMul com.microsoft::MatMulInteger16")
def matmul(node: Node) -> Axes:
    left, right, result = _product(node.operand(0), node.operand(1))
    return Axes([left, right], [result], broadcasts=True, mutual=True)


@rule("MatMulInteger QLinearMatMul com.microsoft::MatMulIntegerToFloat")
def quantized_matmul(node: Node) -> Axes | None:
    """Like MatMul, except along an axis that has a scale, zero point or bias for each entry."""
    right_index, for_right = {"MatMulInteger": (1, [3]), "QLinearMatMul": (3, [4, 5])}.get(
        node.op, (1, [3, 5, 6])
    )
    a, b = node.operand(0), node.operand(right_index)
    parameters = [(i, x) for i, x in enumerate(node.inputs) if x and i not in (0, right_index)]
    long = [index for index, x in parameters if dims.product(x.shape) != 1]
    if not long:
        left, right, result = _product(a, b)
        return Axes([left, *[()] * (right_index - 1), right], [result], broadcasts=True)
    return mixing(node, [-1]) if b.rank == 2 and set(long) <= set(for_right) else None


@rule("com.microsoft::MatMulNBits com.microsoft::MatMulBnb4")
def packed_matmul(node: Node) -> Axes | None:
    return mixing(node, [-1])


@rule("com.microsoft::FusedMatMul com.microsoft::TransposeMatMul")
def fused_matmul(node: Node) -> Axes | None:
    a, b = node.operand(0), node.operand(1)
    if node.attrs.get("transBatchA") or node.attrs.get("transBatchB") or min(a.rank, b.rank) < 2:
        return None
    left, right, result = _product(a, b)
    return Axes([_flipped(node, "transA", left), _flipped(node, "transB", right)], [result], True)


def _flipped(node: Node, attribute: str, labels: Labels) -> Labels:
    return [*labels[:-2], labels[-1], labels[-2]] if node.attrs.get(attribute) else labels


@rule("Gemm com.microsoft::FusedGemm")
def gemm(node: Node) -> Axes:
    operands = [_flipped(node, "transA", "mk"), _flipped(node, "transB", "kn")]
    return Axes([*operands, *aligned(node, "mn", 2)], ["mn"], broadcasts=True)


@rule("com.microsoft::QGemm")
def quantized_gemm(node: Node) -> Axes:
    """The columns stay together, since each may have its own scale."""
    a, b = _flipped(node, "transA", "mk"), _flipped(node, "transB", ["k", None])
    return Axes([a, [], [], b, [], [], *aligned(node, ["m", None], 6)[:1]], [["m", None]], True)


@rule("com.microsoft::CDist")
def distances(node: Node) -> Axes:
    return Axes(["mk", "nk"], ["mn"])


@rule("com.microsoft::MoE")
def experts(node: Node) -> Axes | None:
    """With a batch, the router's scores have it folded into their rows."""
    shape = node.operand(0).shape
    if shape[:-2] not in ((), (1,)):
        return None
    labels = [*[None] * (len(shape) - 2), "row", None]
    return Axes([labels, ["row", None]], [labels])


@rule("Einsum")
def einsum(node: Node) -> Axes | None:
    left, arrow, right = node.attrs["equation"].decode().replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(node.inputs):
        return None
    spans = [
        t.rank - len(term.replace("...", "")) for term, t in zip(terms, node.operands, strict=True)
    ]
    width = max(spans)

    def labels(term: str, span: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *(range(width - span, width) if dots else ()), *after]

    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    inputs = [labels(term, span) for term, span in zip(terms, spans, strict=True)]
    diagonal = {label for term in inputs for label in term if term.count(label) > 1}
    *inputs_kept, result = [
        [None if label in diagonal else label for label in term]
        for term in [*inputs, labels(right, width)]
    ]
    return Axes(inputs_kept, [result], broadcasts=True)


@rule("Det")
def determinant(node: Node) -> Axes:
    labels = all_but(node.operand(0).rank, [-1, -2])
    return Axes([labels], [labels[:-2]])


@rule("Trilu com.microsoft::Inverse")
def by_matrix(node: Node) -> Axes | None:
    return mixing(node, [-1, -2])


def has_window(node: Node) -> bool:
    """A size of 0 is a window too: it leaves a row nothing on that side."""
    return any(node.attrs.get(f"{side}_window_size", -1) != -1 for side in ("left", "right"))


@rule("Attention")
def standard_attention(node: Node) -> Axes | None:
    """What could not be respelled as our attention: windows, for one."""
    queries, mask = node.operand(0), node.optional(3)
    if node.output_count > 1 or any(node.inputs[4:]):
        return None
    row = None if node.attrs.get("is_causal") or mask or has_window(node) else "row"
    labels = ["batch", None, row, None] if queries.rank == 4 else ["batch", row, None]
    others = ["batch", *[None] * (queries.rank - 1)]
    masks = aligned(node, ["batch", None, None, None], 3)
    return Axes([labels, others, others, *masks], [labels], broadcasts=True)


@rule("com.microsoft::MultiHeadAttention")
def multi_head_attention(node: Node) -> Axes | None:
    plain = all((tensor := node.optional(index)) and tensor.rank == 3 for index in range(3))
    if not plain or node.output_count > 1 or any(node.inputs[4:]):
        return None
    labels = ["batch", None if node.attrs.get("unidirectional") else "row", None]
    return Axes([labels, ["batch", None, None], ["batch", None, None]], [labels])


@rule("RotaryEmbedding")
def rotary_embedding(node: Node) -> Axes:
    four = node.operand(0).rank == 4
    labels = ["batch", "head", "row", None] if four else ["batch", "row", None]
    if node.optional(3):
        return Axes([labels, [], [], ["batch", "row"]], [labels])
    return Axes([labels, ["batch", "row", None], ["batch", "row", None]], [labels])


@rule("com.microsoft::RotaryEmbedding")
def contrib_rotary_embedding(node: Node) -> Axes | None:
    x, positions = node.operand(0), node.operand(1)
    if positions.shape != (x.shape[0], x.shape[-2]):  # one position is that of the first row
        return None
    labels = ["batch", *[None] * (x.rank - 3), "row", None]
    return Axes([labels, ["batch", "row"]], [labels])
