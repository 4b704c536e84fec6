"""Classical machine learning (`ai.onnx.ml`), on tables of `[rows, features]`."""

from ..ir.axes import Axes
from ..ir.graph import Node
from ..ir.registry import rule
from .labels import mixing, only


def _ml(names: str) -> str:
    return " ".join(f"ai.onnx.ml::{name}" for name in names.split())


@rule(_ml("Binarizer CategoryMapper LabelEncoder"))
def by_entry(node: Node) -> Axes | None:
    return mixing(node, [])


@rule(_ml("OneHotEncoder"))
def encoder(node: Node) -> Axes:
    labels = range(node.operand(0).rank)
    return Axes([labels], [[*labels, None]])


@rule(_ml("ArrayFeatureExtractor"))
def columns(node: Node) -> Axes | None:
    return mixing(node, [-1]) if node.operand(0).rank > 1 else None


@rule(_ml("FeatureVectorizer Imputer LinearRegressor Normalizer Scaler SVMRegressor"))
@rule(_ml("TreeEnsemble TreeEnsembleRegressor") + " TfIdfVectorizer")
def by_row(node: Node) -> Axes | None:
    """A vector is a single row."""
    if any(tensor.rank != 2 for tensor in node.operands):
        return None
    return Axes([only(2, 0)] * len(node.inputs), [only(2, 0)])


@rule(_ml("LinearClassifier SVMClassifier TreeEnsembleClassifier"))
def classifier(node: Node) -> Axes | None:
    if node.operand(0).rank != 2:
        return None
    return Axes([only(2, 0)], [only(1, 0), only(2, 0)][: node.output_count])
