from dataclasses import replace

from one_pass import around
from support.graphs import joined

from ortkv_passes import TARGETS
from ortkv_passes.frontend.convert import raise_opset


def test_an_old_softmax_keeps_its_trailing_axes_together():
    before, after = around(raise_opset, joined("m = Softmax<axis=1>(h)", opset=11, ir=7))
    assert (before.source.opsets[""], after.source.opsets[""]) == (11, 14)
    assert "Flatten" in [node.op_type for node in after.source.nodes]


def test_the_target_chooses_the_opset():
    target = replace(TARGETS["portable"], opset=21)
    _, after = around(raise_opset, joined("m = Relu(h)"), target)
    assert after.source.opsets[""] == 21
