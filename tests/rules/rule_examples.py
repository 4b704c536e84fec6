"""Example nodes for any operator: from its schema, from ONNX's own test cases, and from a list."""

import importlib
import pkgutil
import warnings
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from listed_examples import LISTED
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case import node as onnx_cases
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from ortkv_passes.ir.protos import op_name

# ONNX takes seconds to compute the answers to its cases for these.
SLOW_CASES = ("MaxPool", "LpPool")
# Our attention has no kernel under that name, and means the same as the standard one.
STAND_INS = {"ortkv::Attention": "Attention"}
_DTYPES = {"float": "f4", "int32": "i4", "uint8": "u1", "bool": "?"}


@dataclass(frozen=True)
class Example:
    op: str
    inputs: tuple  # arrays, or None for one left out
    attributes: tuple = ()  # AttributeProtos
    outputs: tuple = ("y",)
    version: int = 0  # of the operator's domain

    def __str__(self):
        attributes = ", ".join(helper.printable_attribute(a) for a in self.attributes)
        shapes = [getattr(x, "shape", type(x).__name__) for x in self.inputs]
        return f"{self.op}-{self.version}<{attributes[:300]}>{shapes}"


@cache
def schemas():
    """By operator, then by the version at which its schema changed."""
    found = defaultdict(dict)
    for schema in get_all_operator_schema():
        name = f"{schema.domain}::{schema.name}".removeprefix("::")
        found[name][schema.since_version] = schema
    return {name: dict(sorted(versions.items())) for name, versions in found.items()}


def examples(op, most=None):
    """With `most`, only that many of ONNX's cases, evenly spread."""
    listed = [made(op, *entry) for entry in LISTED[op]]
    borrowed = [] if most and op in SLOW_CASES else _from_onnx(op)
    borrowed = borrowed[:: -(-len(borrowed) // most) or 1] if most else borrowed
    return [*listed, *borrowed, *([] if listed else _from_schema(op))]


def at_version(example, version):
    """The same node under another schema, where an input may have been an attribute."""
    versions = schemas()[STAND_INS.get(example.op, example.op)]
    schema = versions[max((v for v in versions if v <= version), default=min(versions))]
    inputs, attributes = list(example.inputs), list(example.attributes)
    for index, formal in enumerate(versions[max(versions)].inputs[: len(inputs)]):
        if formal.name.lower() in schema.attributes and inputs[index] is not None:
            many = str(schema.attributes[formal.name.lower()].type).endswith("S")
            values = inputs[index].ravel().tolist()
            if values:
                value = values if many else values[0]
                attributes.append(helper.make_attribute(formal.name.lower(), value))
            inputs[index] = None
    while inputs and inputs[-1] is None:
        inputs.pop()
    return replace(example, inputs=tuple(inputs), attributes=tuple(attributes), version=version)


def made(op, inputs, attributes):
    attributes = dict(attributes)
    outputs = tuple(f"y{index}" for index in range(attributes.pop("outputs", 1)))
    protos = tuple(helper.make_attribute(*pair) for pair in attributes.items())
    return Example(op, tuple(inputs), protos, outputs)


def _from_schema(op):
    """Every required input with one shape, and each axis in turn. Most operators take that."""
    if op not in schemas():
        return
    schema, rng = [*schemas()[op].values()][-1], np.random.default_rng(0)
    required = [formal for formal in schema.inputs if "Optional" not in str(formal.option)]
    required *= 2 if required and "Variadic" in str(required[0].option) else 1
    inputs = []
    for formal in required:
        dtype = next((d for name, d in _DTYPES.items() if f"tensor({name})" in formal.types), None)
        if dtype is None:
            return
        draws = rng.uniform(-1.5, 1.5, (2, 3, 4, 5))
        inputs.append(draws > 0 if dtype == "?" else (draws + 3 * (dtype != "f4")).astype(dtype))
    yield made(op, inputs, {})
    for axis in (0, 1, -2):
        if "axis" in schema.attributes:
            yield made(op, inputs, {"axis": axis})
        elif [formal.name for formal in schema.inputs] == ["data", "axes"]:
            yield made(op, [inputs[0], np.array([axis])], {"keepdims": axis % 2})


def _from_onnx(op):
    wanted = op.removeprefix("ai.onnx.ml::").lower()
    for module in _case_modules().get(wanted, ()):
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module(module)  # which adds its cases to the list below
    found = []
    for case in onnx_cases._NodeTestCases:
        node, (given, _) = case.model.graph.node[0], case.data_sets[0]
        if len(case.model.graph.node) > 1 or op_name(node) != op:
            continue
        arrays = [numpy_helper.to_array(x) if isinstance(x, TensorProto) else x for x in given]
        if all(isinstance(x, np.ndarray | np.generic) and _is_plain(x) for x in arrays):
            remaining = map(np.asarray, arrays)
            inputs = tuple(next(remaining) if name else None for name in node.input)
            outputs = tuple(name and f"y{index}" for index, name in enumerate(node.output))
            found.append(Example(op, inputs, tuple(node.attribute), outputs))
    return found


def _is_plain(x):
    return x.dtype.isbuiltin != 2 and x.dtype != np.float16 and 0 < x.size < 20_000


@cache
def _case_modules():
    found = defaultdict(list)
    for module in pkgutil.walk_packages(onnx_cases.__path__, f"{onnx_cases.__name__}."):
        found[module.name.rpartition(".")[2].replace("_", "")].append(module.name)
    return found
