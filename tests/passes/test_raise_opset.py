from contextlib import suppress
from dataclasses import replace

import pytest
from one_pass import around
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel
from support.graphs import Compiled, joined

from ortkv_passes import TARGETS, CompileError
from ortkv_passes.frontend.ask_runtime import ask_runtime
from ortkv_passes.frontend.convert import raise_opset
from tools.graphs.oracle import original


def test_an_old_softmax_keeps_its_trailing_axes_together():
    before, after = around(raise_opset, joined("m = Softmax<axis=1>(h)", opset=11, ir=7))
    assert (before.source.opsets[""], after.source.opsets[""]) == (11, 14)
    assert "Flatten" in [node.op_type for node in after.source.nodes]


def test_the_target_chooses_the_opset():
    target = replace(TARGETS["portable"], opset=21)
    _, after = around(raise_opset, joined("m = Relu(h)"), target)
    assert after.source.opsets[""] == 21


def test_two_branches_may_give_one_name_two_types():
    pad = "Pad<pads=[0,1,0,0,0,0], value=0.5>(d)"
    middle = f"""n = ReduceMax<keepdims=0>(a)  c = Cast<to=9>(n)  m = If(c) <
        then_branch = t () => (float[] u) {{ d = Cast<to=11>(h)  e = {pad}  u = Cast<to=1>(e) }},
        else_branch = f () => (float[] z) {{ d = Neg(h)  z = {pad} }}>"""
    Compiled(joined(middle, opset=9)).check_lengths([(5, 3)])


def test_a_model_that_would_lose_a_kernel_is_refused():
    model = joined("e = GlobalLpPool(h)  m = Mul(h, e)")
    if loads(joined("e = GlobalLpPool(h)  m = Mul(h, e)", opset=24)):
        pytest.skip("this ONNX Runtime has the kernel")
    with pytest.raises(CompileError, match=r"Cannot raise opset 18 to 24.*GlobalLpPool"):
        around(ask_runtime, model, replace(TARGETS["portable"], opset=24))


def loads(model):
    with suppress(NoKernel):
        return original(model)
