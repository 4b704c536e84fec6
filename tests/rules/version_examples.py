"""Nodes at one version of an operator: the rules' examples, with what its schema lets vary."""

import random
import re
from dataclasses import replace

import numpy as np
from listed_examples import f, n
from onnx import helper, numpy_helper
from rule_examples import at_version, examples, made, schemas

from tools.graphs.build import parse

_TYPES = {"float16": "f2", "double": "f8", "int32": "i4", "int64": "i8", "uint8": "u1"}
_TYPES |= {"int8": "i1", "uint32": "u4", "uint64": "u8", "int16": "i2", "uint16": "u2"}
_IMAGE = f(2, 3, 5, 7)
_WINDOW = {"kernel_shape": [3, 2], "strides": [3, 2], "pads": [1, 0, 2, 1]}
_SUM = parse("""g (float[2] total, float[2] x) => (float[2] next, float[2] y) {
    next = Add(total, x)  y = Mul(next, x) }""").graph
_LOOP = parse("""g (int64 i, bool go, float[2] x) => (bool on, float[2] next, float[2] y) {
    on = Identity(go)  next = Softmax<axis=0>(x)  y = Neg(x) }""").graph
_EACH = parse("g (float[] x) => (float[] y) { y = Softmax(x) }").graph
_ITEMS = [f(2, 3, 2), f(2, 3, 2)]
# With an empty input ONNX Runtime aborts on these, or returns memory that it never wrote.
_NEVER_EMPTY = {"GRU", "LSTM", "RNN", "Unique"}


class Present(np.ndarray):
    """An array that is fed as an optional."""


def _scales(*values):
    return np.array(values, "f4")


def _scan(lengths, **attributes):
    attributes |= {"body": _SUM, "num_scan_inputs": 1, "outputs": 2}
    return ("Scan", lengths, f(3, 2), f(3, 4, 2), attributes)


# Forms that the newest version has lost, or that the rules' examples cannot hold.
_OLD_FORMS = [
    ("Affine ParametricSoftplus ScaledTanh", _IMAGE, {"alpha": 0.7, "beta": 1.3}),
    ("BatchNormalization", f(2, 3, 4), *f(3, 3, 4), abs(f(3, 4)), {"spatial": 0}),
    ("BatchNormalization", f(2, 3, 4), *f(3, 3), abs(f(3)), {}),
    ("ConcatFromSequence", _ITEMS, {"axis": 1}),
    ("Crop", _IMAGE, {"border": [1, 2, 0, 1]}),
    ("Crop", _IMAGE, {"border": [2, 1, 0, 0], "scale": [2, 3]}),
    ("Dropout", _IMAGE, {"outputs": 2}),
    ("DynamicSlice", _IMAGE, np.array([1, -3]), np.array([9, -1]), np.array([3, 2]), {}),
    ("GroupNormalization", f(2, 6, 5), f(2), f(2), {"num_groups": 2}),
    ("ImageScaler", _IMAGE, {"bias": [0.1, 0.2, 0.3]}),
    ("Loop", np.array(3), np.array(True), f(2), {"body": _LOOP, "outputs": 2}),
    ("MeanVarianceNormalization", f(2, 3, 4), {"normalize_variance": 0}),
    ("Multinomial", f(3, 4), {"sample_size": 5}),
    ("Optional", _IMAGE, {}),
    ("OptionalGetElement OptionalHasElement", _IMAGE.view(Present), {}),
    ("Pad", f(3, 4), {"pads": [1, 0, -1, 2], "value": 0.5}),
    ("RandomNormal RandomUniform", {"shape": [2, 3]}),
    ("Range", *(np.array(x, "f4") for x in (0.5, 4, 0.7)), {}),
    ("SequenceAt SequenceErase", _ITEMS, np.array(-1), {}),
    ("SequenceInsert", _ITEMS, f(2), {}),
    ("SequenceLength", _ITEMS, {}),
    ("SequenceMap", _ITEMS, {"body": _EACH}),
    ("Scatter", f(3, 4), n(3, 1, 4), f(1, 4), {}),
    ("AveragePool LpPool MaxPool", _IMAGE, {**_WINDOW, "ceil_mode": 1}),
    ("AveragePool", _IMAGE, {**_WINDOW, "ceil_mode": 1, "count_include_pad": 1}),
    ("AveragePool LpPool MaxPool", _IMAGE, {"kernel_shape": [2, 1], "strides": [3, 4]}),
    ("Upsample", _IMAGE, {"scales": [1, 1, 1.7, 2.0]}),
    ("Upsample Resize", _IMAGE, _scales(1, 1, 1.7, 3), {}),
    ("Resize", _IMAGE, _scales(1, 1, 0.6, 0.75), {}),
    ("Resize", _IMAGE, _scales(1, 1, 0.6, 1.1), {}),
    ("Resize", _IMAGE, _scales(1, 1, 1.5, 0.4), {}),
    ("Resize", _IMAGE, _scales(), _scales(1, 1, 1.5, 0.6), {}),
    ("Resize", _IMAGE, _scales(), _scales(), np.array([2, 3, 8, 4]), {}),
    ("Scan", f(2), f(4, 2), {"body": _SUM, "num_scan_inputs": 1, "outputs": 2}),
    _scan(None),
    _scan(None, directions=[1]),
    _scan(np.array([4, 1, 2]), directions=[1]),
    _scan(np.array([2, 3, 1])),
]


def starting_points(op, version, most):
    olds = [made(op, form[1:-1], form[-1]) for form in _OLD_FORMS if op in form[0].split()]
    known = schema_at(op, version).attributes
    for example in olds + [at_version(e, version) for e in examples(op, most)]:
        kept = tuple(attribute for attribute in example.attributes if attribute.name in known)
        example = replace(example, attributes=kept, version=version)
        seed = {"INT": 1, "FLOAT": 1.0}[known["seed"].type.name] if "seed" in known else None
        yield _with_attribute(example, "seed", seed)


def schema_at(op, version):
    return schemas()[op][max(since for since in schemas()[op] if since <= version)]


def variations(example, pairs):
    """Each single change, and that many random pairs of changed attributes. Most are invalid."""
    schema, rng = schema_at(example.op, example.version), random.Random(0)
    changes = [(name, v) for name, formal in schema.attributes.items() for v in _values(formal)]
    changes = [change for change in changes if change[0] != "seed"]
    for change in changes:
        yield _with_attribute(example, *change)
    for _ in range(pairs * (len(schema.attributes) > 1 and len(changes) > 1)):
        first, second = rng.sample(changes, 2)
        yield _with_attribute(_with_attribute(example, *first), *second)
    yield from _with_other_inputs(example, schema)


def _values(formal):
    """None leaves the attribute out. A text's choices stand in its description."""
    words = re.findall(r"""["'`](\w+)["'`]|\b([A-Z_]{3,})\b|(\w+) \(default""", formal.description)
    choices = {"INT": [0, 1], "FLOAT": [0.3], "STRING": sorted({*map("".join, words)})}
    if formal.name == "axis":
        choices["INT"] += [2, -1, -2]
    if formal.name == "mode":
        choices["STRING"] += ["linear", "reflect", "edge"]
    return [None, *choices.get(formal.type.name, [])]


def _with_attribute(example, name, value):
    kept = [attribute for attribute in example.attributes if attribute.name != name]
    added = [] if value is None else [helper.make_attribute(name, value)]
    return replace(example, attributes=(*kept, *added))


def _with_other_inputs(example, schema):
    """The first input, and those of its type: in each other type, empty, and not finite."""
    if not example.inputs or type(first := example.inputs[0]) is not np.ndarray:
        return
    formals = schema.inputs + schema.inputs[-1:] * len(example.inputs)

    def changed(change):
        pairs = zip(example.inputs, formals, strict=False)
        alike = [(x, x is not None and own.typeStr == formals[0].typeStr) for x, own in pairs]
        with np.errstate(all="ignore"):
            inputs = [np.asarray(change(x)) if same else x for x, same in alike]
        return replace(example, inputs=tuple(inputs))

    if first.dtype.kind == "f":
        for name, dtype in _TYPES.items():
            if f"tensor({name})" in formals[0].types:
                yield changed(lambda x, to=dtype: (x if "f" in to else abs(x) * 3 + 1).astype(to))
        odd = np.resize(np.array([np.inf, 1, np.nan, -np.inf, 0], first.dtype), first.shape)
        yield replace(example, inputs=(odd, *example.inputs[1:]))
    for axis in {0, first.ndim - 1} if first.ndim and example.op not in _NEVER_EMPTY else ():
        yield changed(lambda x, axis=axis: x.take([], axis) if x.shape == first.shape else x)


def is_defined(example, home):
    """False where ONNX Runtime does not refuse a node, and yet gives it no meaning."""
    if example.op == "AveragePool":  # the divisor of a window that exceeds its input
        found = {a.name: a.ints or a.s for a in example.attributes}
        lengths = np.array(example.inputs[0].shape[2:])
        if found.get("auto_pad", b"NOTSET") == b"NOTSET":
            lengths += np.reshape(found.get("pads", [0, 0]), (2, -1)).sum(0)
        return (lengths >= found.get("kernel_shape", 0)).all()
    if example.op == "Upsample":  # ONNX Runtime 1.30 crashes on scales that are no list
        return all(x.ndim == 1 for x in example.inputs[1:])
    # It crashes as it loads one of its own norms in a function.
    own = example.op.endswith("LayerNormalization") and schema_at(example.op, example.version)
    return not (own and own.since_version == 1 and home == "function")


def bare(op, version):
    """A node that is only good for asking whether ONNX Runtime has a kernel."""
    schema = schema_at(op, version)
    types = [sorted(x.types, key=lambda t: t != "tensor(float)")[0] for x in schema.inputs]
    inputs = [np.zeros(1, _TYPES.get(kind[7:-1], "f4")) for kind in types]
    dummies = {"INT": 1, "FLOAT": 1.0, "INTS": [1], "FLOATS": [1.0], "STRING": "", "GRAPH": _EACH}
    attributes = {name: dummies[a.type.name] for name, a in schema.attributes.items() if a.required}
    return replace(made(op, inputs, attributes | {"outputs": schema.min_output}), version=version)


def model_and_feeds(example, home="graph"):
    """`home` is where the node lies: in the graph, a branch or a function.

    With "weights" it lies in the graph, and only its first input is fed.
    """
    names = ["" if x is None else f"x{index}" for index, x in enumerate(example.inputs)]
    feeds = {name: x for name, x in zip(names, example.inputs, strict=True) if name}
    results, functions, weights = [name for name in example.outputs if name], [], {}
    node = helper.make_node(example.op, names, example.outputs)
    node.attribute.extend(example.attributes)
    opsets = [helper.make_opsetid("", example.version), helper.make_opsetid("local", 1)]
    if home == "weights":
        weights = {
            name: feeds.pop(name) for name in [*feeds][1:] if type(feeds[name]) is np.ndarray
        }
    elif home == "function":
        functions = [helper.make_function("local", "F", [*feeds], results, [node], opsets[:1])]
        node = helper.make_node("F", [*feeds], results, domain="local")
    elif home == "branch":
        branch = helper.make_graph([node], "branch", [], _untyped(results))
        results, feeds["yes"] = [f"outer {name}" for name in results], np.array(True)
        node = helper.make_node("If", ["yes"], results, then_branch=branch, else_branch=branch)
    inputs = [helper.make_value_info(name, _type_of(x)) for name, x in feeds.items()]
    stored = [numpy_helper.from_array(x, name) for name, x in weights.items()]
    graph = helper.make_graph([node], "example", inputs, _untyped(results), stored)
    return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=10), feeds


def _untyped(names):
    return [helper.make_empty_tensor_value_info(name) for name in names]


def _type_of(x):
    if isinstance(x, list):
        return helper.make_sequence_type_proto(_type_of(x[0]))
    tensor = helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim
    )
    return helper.make_optional_type_proto(tensor) if isinstance(x, Present) else tensor
