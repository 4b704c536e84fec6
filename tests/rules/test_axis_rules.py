"""Every registered rule, at every version of its operator. A new rule is picked up by itself."""

import pytest
from rule_contract import Operator, assert_same, check_rule, model_of
from rule_examples import STAND_INS, at_version, examples, schemas

from ortkv_passes.frontend.convert import raise_opset
from ortkv_passes.frontend.load import load
from ortkv_passes.ir.registry import RULES
from ortkv_passes.lower.targets import LOWEST_OPSET, TARGETS
from ortkv_passes.program import Program
from ortkv_passes.rules import elementwise

OLDEST_OPSET = 7  # that ONNX Runtime runs
SIZES = [pytest.param(1, id="some"), pytest.param(12, id="more", marks=pytest.mark.slow)]


def versions(op, old=False):
    """Those that the rules see, or else the old ones, which the compiler raises first."""
    since = [*schemas()[STAND_INS.get(op, op)]]
    if "::" in STAND_INS.get(op, op):
        return [] if old else since
    if old:
        return sorted({max(version, OLDEST_OPSET) for version in since if version < LOWEST_OPSET})
    return sorted({max(version, LOWEST_OPSET) for version in since})


def axes_tried(op, most):
    return sum(check_rule(at_version(e, v)) for e in examples(op, most) for v in versions(op))


@pytest.mark.parametrize("most", SIZES)
@pytest.mark.parametrize("op", RULES)
def test_only_the_changed_row_changes(op, most):
    if STAND_INS.get(op, op) not in schemas():
        pytest.skip("this ONNX Runtime is older than the operator")
    tried = axes_tried(op, most) or axes_tried(op, None)
    assert tried, f"No example exercises the rule for {op}. Add one to listed_examples.py."


@pytest.mark.parametrize("most", SIZES)
@pytest.mark.parametrize("op", [op for op in RULES if op in schemas() and versions(op, old=True)])
def test_raising_an_old_version_keeps_its_meaning(op, most):
    olds = [at_version(e, v) for e in examples(op, most) for v in versions(op, old=True)]
    for example in olds:
        if original := Operator.accepting(example):
            program = raise_opset(Program(load(model_of(example)), TARGETS["portable"], []))
            raised = Operator(program.source.without_large_weights())
            for pair in zip(raised(example.inputs), original(example.inputs), strict=True):
                assert_same(*pair, str(example))


@pytest.mark.parametrize("op", ["Softmax", "CumSum", "Trilu", "DynamicQuantizeLinear", "EyeLike"])
def test_a_wrong_rule_is_refuted(op, monkeypatch):
    monkeypatch.setitem(RULES, op, elementwise.with_scalar_parameters)
    with pytest.raises(AssertionError):
        axes_tried(op, None)
