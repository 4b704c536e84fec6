"""Derives the graph for a cache that is stored in other element types than the declared ones."""

import copy
from pathlib import Path

import onnx

from ortkv._builder import Builder, Value
from ortkv._bundle.narrow import TYPES, decoded, encoded
from ortkv_format.encodings import SCALE_ENTRIES, Encodings
from ortkv_format.manifest import Manifest

_DOMAIN, _ENCODER = "ortkv", "ByteRows"
_ATTENTIONS = ("CachedAttention", "CausalAttention", "CappedAttention", "IntegerAttention")
_KEYS_AND_VALUES = slice(1, 3)


def derive(source: Path, manifest: Manifest, encodings: Encodings) -> bytes:
    """The graph in `source`, taking each cache tensor and returning its new rows as encoded.

    Arithmetic stays as it was, and large weights stay in their file. ortkv's attention reads the
    stored rows itself. For any other node an input is decoded just before its first use, so that
    one attention's wide copy is live at a time.
    """
    stored: dict[str | None, str] = {}
    for entry in manifest.cache:
        if (dtype := encodings[entry.name].dtype) and dtype != entry.dtype:
            stored |= dict.fromkeys((entry.name, entry.grows.rows if entry.grows else None), dtype)
    model, op = onnx.load(source, load_external_data=False), Builder()
    graph, functions = model.graph, _Functions(model)
    changed = [value for value in (*graph.input, *graph.output) if value.name in stored]
    wide = {value.name: f"{value.name}/as_declared" for value in changed}
    inputs = {value.name for value in graph.input if value.name in stored}
    waiting = set(inputs)
    for node in graph.node:
        pair = node.input[_KEYS_AND_VALUES]
        attends = node.domain == _DOMAIN and node.op_type in _ATTENTIONS and inputs >= {*pair}
        if attends:
            node.overload = functions.decoding(node, stored[pair[0]])
        for index, name in enumerate(node.input):
            if name in wide and node.op_type != "Shape" and not (attends and name in pair):
                node.input[index] = wide[name]
                if name in waiting:
                    waiting.remove(name)
                    _name(op, decoded(op, Value(op, name), stored[name]), wide[name])
        op.add(node)
        for index, name in enumerate(node.output):
            if name in wide:
                node.output[index] = wide[name]
                functions.encode(op, wide[name], name, stored[name])
    for value in changed:
        if value.name not in waiting:
            graph.value_info.append(onnx.helper.make_value_info(wide[value.name], value.type))
        _declare(value.type.tensor_type, stored[value.name])
    graph.ClearField("node")
    graph.node.extend(op.take())
    return model.SerializeToString(deterministic=True)


class _Functions:
    """Adds the bodies that stand in for the native kernels."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._all, self._has_kernels = model.functions, bool(model.functions)
        self._opset = next(entry for entry in model.opset_import if not entry.domain)

    def decoding(self, node: onnx.NodeProto, dtype: str) -> str:
        """The overload of an attention's function that takes stored keys and values."""
        overload = f"{node.overload}_{dtype}"
        if not self._find(node.op_type, overload):
            body, op = copy.deepcopy(self._find(node.op_type, node.overload)[0]), Builder("stored_")
            names = body.input[_KEYS_AND_VALUES]
            body.input[_KEYS_AND_VALUES] = [f"{name}_stored" for name in names]
            for name in names:
                _name(op, decoded(op, Value(op, f"{name}_stored"), dtype), name)
            nodes, body.overload = [*op.take(), *copy.deepcopy(body).node], overload
            body.ClearField("node")
            body.node.extend(nodes)
            self._all.append(body)
        return overload

    def encode(self, op: Builder, source: str, name: str, dtype: str) -> None:
        """int8 takes twenty standard nodes, which a decoder's step would feel in every layer."""
        version = self._opset.version
        if dtype not in SCALE_ENTRIES or not self._has_kernels:
            return _name(op, encoded(op, Value(op, source), dtype, version), name)
        if not self._find(_ENCODER, ""):
            inner = Builder("stored_")
            _name(inner, encoded(inner, Value(inner, "X"), dtype, version), "Y")
            parts = _DOMAIN, _ENCODER, ["X"], ["Y"], inner.take(), [self._opset]
            self._all.append(onnx.helper.make_function(*parts))
        op.node(_ENCODER, source, outputs=[name], domain=_DOMAIN)
        return None

    def _find(self, name: str, overload: str) -> list[onnx.FunctionProto]:
        return [f for f in self._all if (f.domain, f.name, f.overload) == (_DOMAIN, name, overload)]


def _name(op: Builder, x: Value, name: str) -> None:
    op.node("Identity", x, outputs=[name])


def _declare(tensor: onnx.TypeProto.Tensor, dtype: str) -> None:
    tensor.elem_type = TYPES[dtype]
    if dtype in SCALE_ENTRIES and tensor.shape.dim:
        width = tensor.shape.dim[-1]
        if width.HasField("dim_value"):
            width.dim_value += SCALE_ENTRIES[dtype]
        else:
            width.Clear()
