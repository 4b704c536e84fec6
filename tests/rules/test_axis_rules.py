"""Every registered rule, at every version of its operator. A new rule is picked up by itself."""

import pytest
from rule_contract import check_rule
from rule_examples import STAND_INS, at_version, examples, schemas

from ortkv_passes.ir.registry import RULES
from ortkv_passes.lower.targets import LOWEST_OPSET
from ortkv_passes.ops.experts import CHOSEN_MATMUL
from ortkv_passes.ops.search.neutral import SEARCHES
from ortkv_passes.rules import elementwise

NO_SCHEMA = (*SEARCHES, CHOSEN_MATMUL)  # The tests of their passes chunk them.
BY_ITS_BODY = "Scan"  # which test_recurrences.py varies
SIZES = [pytest.param(1, id="some"), pytest.param(12, id="more", marks=pytest.mark.slow)]


def versions(op):
    """Those that the rules see. The compiler raises older ones first."""
    since = [*schemas()[STAND_INS.get(op, op)]]
    if "::" in STAND_INS.get(op, op):
        return since
    return sorted({max(version, LOWEST_OPSET) for version in since})


def axes_tried(op, most):
    return sum(check_rule(at_version(e, v)) for e in examples(op, most) for v in versions(op))


@pytest.mark.parametrize("most", SIZES)
@pytest.mark.parametrize("op", [op for op in RULES if op not in (*NO_SCHEMA, BY_ITS_BODY)])
def test_only_the_changed_row_changes(op, most):
    if STAND_INS.get(op, op) not in schemas():
        pytest.skip("this ONNX Runtime is older than the operator")
    tried = axes_tried(op, most) or axes_tried(op, None)
    assert tried, f"No example exercises the rule for {op}. Add one to listed_examples.py."


@pytest.mark.parametrize("op", ["Softmax", "CumSum", "Trilu", "DynamicQuantizeLinear", "EyeLike"])
def test_a_wrong_rule_is_refuted(op, monkeypatch):
    monkeypatch.setitem(RULES, op, elementwise.with_scalar_parameters)
    with pytest.raises(AssertionError):
        axes_tried(op, None)
