"""A user's own operator library, compiled here."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import set_external_data
from support.graphs import CROSS, Compiled, graph, joined

import ortkv
from tools.graphs.oracle import assert_close, cpu_session, original, random_feeds

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not (compiler := shutil.which("c++")):
        pytest.skip("needs a C++ compiler")
    path = tmp_path_factory.mktemp("library") / "libcentre.so"
    flags = ["-std=c++17", "-shared", "-fPIC", "-I", HERE.parents[1] / "native"]
    subprocess.run([compiler, *flags, HERE / "centre_operator.cpp", "-o", path], check=True)
    return path


def with_rank(model, rank):
    """The library infers no shapes, so the rank of `c` is known only from an annotation."""
    model.graph.value_info.append(
        helper.make_tensor_value_info("c", TensorProto.FLOAT, ["?"] * rank)
    )
    return model


@pytest.mark.parametrize("opset", [11, 18])
def test_it_is_taken_to_mix_its_rows(library, opset):
    compiled = Compiled(joined("m = local.Centre(h)", opset=opset), custom_ops=[library])
    assert compiled.check_lengths().stops == ["Centre"]
    assert not compiled.manifest.chunking.exact


def test_on_the_anchors_it_runs_in_prime(library):
    body = "c = local.Centre(a)" + CROSS.replace("(a,", "(c,")
    compiled = Compiled(with_rank(graph(body), 3), custom_ops=[library]).check_lengths()
    assert "Centre" in compiled.operators("prime")
    assert "Centre" not in compiled.operators("query")
    assert compiled.manifest.chunking.exact


def test_on_a_weight_the_rows_still_split(library):
    model = with_rank(joined("c = local.Centre(w2)  m = MatMul(h, c)"), 2)
    compiled = Compiled(model, custom_ops=[library])
    assert compiled.check_lengths().manifest.chunking.exact


def test_in_a_branch(library):
    middle = """t = ReduceSum<keepdims=0>(q)  c = Greater(t, zero)
        m = If(c) <then_branch = one () => (float[] u) { u = local.Centre(h) },
                   else_branch = two () => (float[] v) { v = Neg(h) }>"""
    Compiled(joined(middle, zero=0.0), custom_ops=[library]).check_lengths()


def test_its_kernel_wins_over_a_function_of_the_same_name(library):
    function = '<domain: "local", opset_import: ["": 18]> Centre (u) => (v) { v = Identity(u) }'
    Compiled(
        joined("m = local.Centre(h)", functions=function), custom_ops=[library]
    ).check_lengths()


def test_a_function_is_not_inlined_past_a_kernel_in_options_that_supply_weights(library):
    function = '<domain: "local", opset_import: ["": 18]> Centre (u) => (v) { v = Identity(u) }'
    model, options = joined("m = local.Centre(h)", functions=function), ort.SessionOptions()
    value = ort.OrtValue.ortvalue_from_numpy(numpy_helper.to_array(model.graph.initializer[0]))
    set_external_data(model.graph.initializer[0], "absent.bin")
    model.graph.initializer[0].ClearField("raw_data")
    options.register_custom_ops_library(str(library))
    options.add_external_initializers(["w0"], [value])
    with pytest.raises(ortkv.Error, match="--custom-ops"):
        ortkv.optimize(model, query=["q"], session_options=options, check=False)
    bundle = ortkv.optimize(
        model, query=["q"], session_options=options, custom_ops=[library], check=False
    )
    feeds = random_feeds(model, A=5, Q=3)
    actual = ortkv.Session(bundle, custom_ops=[library]).run(None, feeds)
    assert_close(actual, cpu_session(model, options).run(None, feeds))


def test_registered_in_session_options_and_checked(library):
    model, options = joined("m = local.Centre(h)"), ort.SessionOptions()
    options.register_custom_ops_library(str(library))
    bundle = ortkv.optimize(model, query=["q"], session_options=options)
    assert bundle.manifest.report["checked"]
    feeds = random_feeds(model, A=5, Q=3)
    actual = ortkv.Session(bundle, sess_options=options).run(None, feeds)
    assert_close(actual, original(model, [library]).run(None, feeds))


def test_without_the_library_the_error_says_how_to_name_it(library):
    model = joined("m = local.Centre(h)")
    with pytest.raises(ortkv.Error, match=r"(?s)Centre.*custom.ops"):
        ortkv.optimize(model, query=["q"])
    bundle = ortkv.optimize(model, query=["q"], custom_ops=[library])
    with pytest.raises(ortkv.Error, match=r"(?s)Centre.*custom.ops"):
        ortkv.Session(bundle).run(None, random_feeds(model, A=5, Q=3))


def test_the_check_has_a_library_that_only_the_options_hold_even_in_a_thread(library):
    options = ort.SessionOptions()
    options.register_custom_ops_library(str(library))
    model = with_rank(graph("c = local.Centre(a)" + CROSS.replace("(a,", "(c,")), 3)
    with ThreadPoolExecutor(1) as pool:
        bundle = pool.submit(ortkv.optimize, model, query="q", session_options=options).result()
    assert bundle.manifest.report["check"]["passed"]
