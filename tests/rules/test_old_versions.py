"""Every version of every operator in ONNX Runtime's schemas, before and after it is raised."""

import copy

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel
from rule_examples import schemas
from version_examples import (
    bare,
    is_defined,
    model_and_feeds,
    schema_at,
    starting_points,
    variations,
)

from ortkv_passes import TARGETS
from ortkv_passes.frontend.convert import inline_functions, raised
from ortkv_passes.frontend.load import load
from ortkv_passes.frontend.raising import UPGRADES
from ortkv_passes.lower.cuda.opset import FUSED_OPSET
from ortkv_passes.lower.targets import LOWEST_OPSET
from ortkv_passes.program import Program
from tools.graphs.oracle import assert_close, original

OLDEST_OPSET = 7  # that ONNX Runtime promises to run
LOWEST, HIGHEST = LOWEST_OPSET, FUSED_OPSET
OPERATORS = sorted(op for op in schemas() if "::" not in op and min(schemas()[op]) < HIGHEST)
UPGRADED = sorted({op for op, _ in UPGRADES} & {*OPERATORS})
ONE_FOR_EACH_UPGRADE = {change: op for (op, _), change in UPGRADES.items() if op in OPERATORS}
HOMES = ("graph", "weights", "branch", "function")


def versions(op):
    """Where the schema changed. One from before the oldest opset is also tried as it began."""
    since = {version for version in schemas()[op] if version < HIGHEST}
    return sorted(since | {max(version, OLDEST_OPSET) for version in since})


def run(model, feeds):
    return original(model).run(None, copy.deepcopy(feeds))


def compare(example, home="graph"):
    """Whether ONNX Runtime runs the example. If so, it must answer alike at each later opset."""
    if not is_defined(example, home):
        return False
    model, feeds = model_and_feeds(example, home)
    try:
        expected = run(model, feeds)
    except Exception:
        return False
    source = inline_functions(Program(load(model), TARGETS["portable"], [])).source
    for opset in (opset for opset in (LOWEST, HIGHEST) if opset > example.version):
        try:
            found = run(raised(source, opset).without_large_weights(1 << 30), feeds)
            assert_close(found, expected, 1e-2 if is_half(example) else 1e-5)
        except Exception as error:
            if not (isinstance(error, NoKernel) and has_lost_its_kernel(example, opset, error)):
                error.add_note(f"{example}, in the {home}, at opset {opset}")
                raise
    return True


def is_half(example):
    return any(getattr(x, "dtype", None) == np.float16 for x in example.inputs)


def has_lost_its_kernel(example, opset, error):
    """ONNX Runtime lacks some of the newest versions, and the compiler then refuses the model."""
    own = example.op in str(error) or example.op not in UPGRADED
    return opset > LOWEST and own


def has_kernel(op, version):
    if version < OLDEST_OPSET or schema_at(op, version).deprecated:
        return False
    model, _ = model_and_feeds(bare(op, version))
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    try:
        original(model)
    except Exception as error:  # if the node is not valid, it may have one
        return not isinstance(error, NoKernel)
    return True


def walk(op, most, pairs=None):
    """Without `pairs`, each example is tried as it stands."""
    for version in versions(op):
        valid = [e for e in starting_points(op, version, most) if compare(e)]
        if not valid and has_kernel(op, version):
            valid = [e for e in starting_points(op, version, None) if compare(e)]
            assert valid, f"Add an example of {op}-{version} to version_examples.py."
        for example in valid if pairs is not None else ():
            for home in HOMES[1:]:
                compare(example, home)
            for variation in variations(example, pairs):
                compare(variation)


@pytest.mark.parametrize(
    "op", [pytest.param(op, marks=() if op in UPGRADED else pytest.mark.slow) for op in OPERATORS]
)
def test_an_example_of_each_version(op):
    walk(op, most=1)


@pytest.mark.slow
@pytest.mark.parametrize("op", sorted({*ONE_FOR_EACH_UPGRADE.values()}))
def test_variations_of_an_operator_that_changed(op):
    walk(op, most=1, pairs=0)


@pytest.mark.long
@pytest.mark.parametrize("op", OPERATORS)
def test_variations_of_every_example(op):
    walk(op, most=None, pairs=8)


@pytest.mark.parametrize("change", [("Resize", 11), ("Dropout", 12), ("DFT", 20)])
def test_a_missing_upgrade_is_noticed(change, monkeypatch):
    monkeypatch.setitem(UPGRADES, change, lambda edit: None)
    with pytest.raises(Exception, match="at opset"):
        walk(change[0], most=1)
