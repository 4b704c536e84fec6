"""Store a float32 weight in 16 bits where that changes none of its values.

Many checkpoints were trained in half precision and widened for export. A decoding step does little
but read its weights, so this halves its time. The arithmetic stays float32.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ..core.weights import Weight
from .names import Names

FEWEST_BYTES = 1 << 18
_VIEWS = ("Slice", "Transpose", "Reshape")


def converted(block: bytes, dtype: int) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.frombuffer(block, np.float32).astype(helper.tensor_dtype_to_np_dtype(dtype))


def narrow_types(
    nodes: list[NodeProto], weights: Mapping[str, Weight], needed: Iterable[str], names: Names
) -> dict[str, int]:
    """The weights to store narrow, which only Linear and Gather read. Widens what Gather gives.

    `needed` are values that are used other than as a node's input.
    """
    readers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
    for node in nodes:
        for index, name in enumerate(node.input):
            readers[name].append((node, index))
    kept, types, widened = set(needed), {}, set()
    for name, weight in weights.items():
        if weight.dtype != TensorProto.FLOAT or weight.data.size < FEWEST_BYTES:
            continue
        gathered = _gathered(name, readers, kept)
        if gathered is not None and (dtype := _exact_type(weight)):
            types[name] = dtype
            widened.update(gathered)
    nodes[:] = [each for node in nodes for each in _widened(node, widened, names)]
    return types


def _gathered(
    name: str, readers: Mapping[str, list[tuple[NodeProto, int]]], kept: set[str]
) -> list[str] | None:
    """The results of the Gathers that read a weight, or None if it must stay float32."""
    pending, results = [name], []
    while pending:
        if (value := pending.pop()) in kept:
            return None
        for node, index in readers.get(value, ()):
            use = node.domain, node.op_type, index
            if use == ("", "Gather", 0):
                results.append(node.output[0])
            elif use in [("", view, 0) for view in _VIEWS]:
                pending.append(node.output[0])
            elif use != ("ortkv", "Linear", 1):
                return None
    return results


def _exact_type(weight: Weight) -> int | None:
    for dtype in (TensorProto.BFLOAT16, TensorProto.FLOAT16):
        if all(converted(b, dtype).astype(np.float32).tobytes() == b for b in weight.blocks()):
            return dtype
    return None


def _widened(node: NodeProto, results: set[str], names: Names) -> list[NodeProto]:
    if node.op_type != "Gather" or node.output[0] not in results:
        return [node]
    wide, node.output[0] = node.output[0], names.numbered("narrow")
    return [node, widen(node.output[0], wide)]


def widen(narrow: str, wide: str) -> NodeProto:
    return helper.make_node("Cast", [narrow], [wide], to=TensorProto.FLOAT)
