"""Operators that mix the axes that they name: reductions, norms, softmax and scans."""

from collections.abc import Sequence

from ..ir.axes import Axes
from ..ir.constants import as_static
from ..ir.graph import FLOAT, Node, Type
from ..ir.registry import RESULTS, rule
from .labels import aligned, all_but, mixing, only


def reduced_axes(node: Node) -> Sequence[int] | None:
    """The axes that a Reduce operator reduces, if they are known."""
    rank = node.operand(0).rank
    axes = as_static(node.optional(1)) if node.optional(1) else node.attrs.get("axes", ())
    if axes is None:
        return None
    if not isinstance(axes, tuple) or not axes:
        return () if node.attrs.get("noop_with_empty_axes") else range(rank)
    return [axis % rank for axis in axes]


def _reducing(node: Node, axes: Sequence[int]) -> Axes:
    labels = all_but(node.operand(0).rank, axes)
    kept = [label for label in labels if label is not None or node.attrs.get("keepdims", 1)]
    return Axes([labels], [kept])


@rule("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare
""")
def reduce(node: Node) -> Axes | None:
    axes = reduced_axes(node)
    return None if axes is None else _reducing(node, axes)


@rule("ArgMax ArgMin")
def argument(node: Node) -> Axes:
    return _reducing(node, [node.attrs.get("axis", 0)])


# Models are raised to opset 14 first. Before 13, the softmaxes coupled all trailing axes.
@rule("Softmax LogSoftmax Hardmax LpNormalization TopK")
def along_axis(node: Node) -> Axes | None:
    return mixing(node, [node.attrs.get("axis", -1)])


@rule("com.microsoft::QLinearSoftmax")
def quantized_softmax(node: Node) -> Axes | None:
    rank = node.operand(0).rank
    axis = node.attrs.get("axis", -1) % rank
    return mixing(node, range(axis, rank) if node.attrs["opset"] < 13 else [axis])


@rule("CumSum CumProd")
def scan(node: Node) -> Axes | None:
    return mixing(node, as_static(node.operand(1)))


@rule("MeanVarianceNormalization")
def mean_variance(node: Node) -> Axes | None:
    axes = node.attrs.get("axes", (0, 2, 3))
    return mixing(node, axes) if isinstance(axes, tuple) else None


@rule("LRN")
def local_response(node: Node) -> Axes | None:
    return mixing(node, [1])


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def layer_norm(node: Node) -> Axes:
    rank = node.operand(0).rank
    labels = all_but(rank, range(node.attrs.get("axis", -1) % rank, rank))
    return Axes(aligned(node, labels), [labels] * node.output_count, broadcasts=True)


@rule("com.microsoft::SkipLayerNormalization com.microsoft::SkipSimplifiedLayerNormalization")
def skip_layer_norm(node: Node) -> Axes:
    labels = all_but(node.operand(0).rank, [-1])
    return Axes(aligned(node, labels)[:2], [labels] * node.output_count, broadcasts=True)


@RESULTS.add(
    "com.microsoft::SkipLayerNormalization com.microsoft::SkipSimplifiedLayerNormalization "
    "com.microsoft::RotaryEmbedding"
)
def _of_the_same_shape(node: Node) -> list[Type]:
    """ONNX knows none of these. A norm's second and third outputs have a number for each row."""
    x = node.operand(0)
    whole, each = Type(x.dtype, x.known_shape), Type(FLOAT, x.known_shape and (*x.shape[:-1], None))
    return [whole, each, each, whole][: node.output_count]


@rule("BatchNormalization")
def batch_norm(node: Node) -> Axes | None:
    labels = range(node.operand(0).rank)
    if node.attrs.get("training_mode") or node.output_count > 1 or len(labels) < 2:
        return None
    return Axes([labels, [1], [1], [1], [1]], [labels])


@rule("InstanceNormalization")
def instance_norm(node: Node) -> Axes:
    labels = only(node.operand(0).rank, 0, 1)
    return Axes([labels, [1], [1]], [labels])


@rule("GroupNormalization")
def group_norm(node: Node) -> Axes:
    labels = only(node.operand(0).rank, 0)
    return Axes([labels], [labels])


@rule("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(node: Node) -> Axes | None:
    if node.attrs.get("reduction") != b"none":
        return None
    scores = all_but(node.operand(0).rank, [1])
    targets = [scores[0], *scores[2:]]
    return Axes([scores, targets], [targets, scores][: node.output_count])
