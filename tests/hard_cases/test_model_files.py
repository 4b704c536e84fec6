"""Model files as people have them: external data, links, and files that are damaged or not ONNX."""

import io
import os
import pickle
import shutil
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import TensorProto
from support.graphs import Compiled, graph, joined

import ortkv
from tools.graphs.oracle import original

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def make():
    return joined("m = Add(h, b0)")


def save(folder, model=None, location="weights.data", **options):
    path = folder / "model.onnx"
    (folder / location).parent.mkdir(parents=True, exist_ok=True)
    options |= {"save_as_external_data": True, "location": location, "size_threshold": 0}
    onnx.save(model or make(), path, **options)
    return path


def set_entry(path, key, value):
    model = onnx.load(path, load_external_data=False)
    for entry in (e for w in model.graph.initializer for e in w.external_data if e.key == key):
        entry.value = value
    path.write_bytes(model.SerializeToString())


def refused(model, message, **roles):
    with pytest.raises(ortkv.Error, match=message):
        ortkv.optimize(model, **(roles or {"query": ["q"]}))


@pytest.mark.parametrize(
    "options",
    [{}, {"all_tensors_to_one_file": False}, {"location": "data/w.bin"}, {"location": "poids é"}],
    ids=["one file", "a file each", "subfolder", "accents"],
)
def test_external_data(tmp_path, options):
    compiled = Compiled(make(), save(tmp_path / "the model", **options))
    shutil.rmtree(tmp_path / "the model")  # the bundle owns its weights
    assert compiled.check_lengths().saved == 0.5


def test_a_relative_path(tmp_path, monkeypatch):
    save(tmp_path)
    monkeypatch.chdir(tmp_path)
    Compiled(make(), "model.onnx").check_lengths([(3, 2)])


def test_external_data_in_attributes_branches_and_functions(tmp_path):
    def model():
        function = """<domain: "local", opset_import: ["": 18]>
            F (u) => (v) { e = Constant<value=float[1]{3}>()  v = Mul(u, e) }"""
        middle = """c = Constant<value=float[1]{2}>()  t = ReduceSum<keepdims=0>(a)  d = Less(t, c)
            g = If(d) <then_branch = one () => (float[] u) <float[1] f = {5}> { u = Add(a, f) },
                       else_branch = two () => (float[] v) { v = local.F(a) }>
            r = ReduceMean(g)  m = Add(h, r)"""
        made = joined(middle, functions=function)
        for tensor in onnx.external_data_helper._get_all_tensors(made):
            array = onnx.numpy_helper.to_array(tensor)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
        return made

    Compiled(model(), save(tmp_path, model(), convert_attribute=True)).check_lengths()


@pytest.mark.parametrize("inside", ["", "onnx"])
@pytest.mark.parametrize("check", [False, True])
def test_links_into_a_folder_of_blobs(tmp_path, inside, check):
    snapshot, blobs = tmp_path / "snapshots" / "main" / inside, tmp_path / "blobs"
    path = save(snapshot)
    blobs.mkdir()
    for number, file in enumerate(sorted(snapshot.iterdir())):
        file.symlink_to(os.path.relpath(file.rename(blobs / f"{number:040}"), snapshot))
    if check:
        assert ortkv.optimize(path, query=["q"]).manifest.report["checked"]
    else:
        assert Compiled(make(), path).check_lengths().saved == 0.5


def test_a_linked_folder_and_a_hard_link(tmp_path):
    save(tmp_path / "real")
    (tmp_path / "link").symlink_to("real")
    (tmp_path / "backup").hardlink_to(tmp_path / "real" / "weights.data")
    Compiled(make(), tmp_path / "link" / "model.onnx").check_lengths([(3, 2)])


@pytest.mark.parametrize(
    "way", ["parent", "through a subfolder", "absolute", "link", "linked folder"]
)
def test_external_data_outside_the_folder_is_refused(tmp_path, way):
    path, outside = save(tmp_path / "model"), tmp_path / "model-other"
    outside.mkdir()
    data = (path.parent / "weights.data").rename(outside / "weights.data")
    (path.parent / "weights.data").symlink_to(data)
    (path.parent / "folder").symlink_to(outside)
    (path.parent / "sub").mkdir()
    location = {
        "parent": "../model-other/weights.data",
        "through a subfolder": "sub/../../model-other/weights.data",
        "absolute": str(data),
        "link": "weights.data",
        "linked folder": "folder/weights.data",
    }
    set_entry(path, "location", location[way])
    refused(path, "outside the model's folder")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.unlink(), "weights.data is missing"),
        (lambda data: (data.unlink(), data.symlink_to("gone")), "weights.data is missing"),
        (lambda data: (data.unlink(), data.symlink_to(data.name)), "weights.data is missing"),
        (lambda data: (data.unlink(), data.mkdir()), "weights.data is missing"),
        (lambda data: data.write_bytes(data.read_bytes()[:-1]), "weights.data is too short"),
        (lambda data: data.write_bytes(b""), "weights.data is too short"),
        (lambda data: data.write_bytes(LFS), "weights.data is a Git LFS pointer"),
    ],
)
def test_damaged_external_data(tmp_path, damage, message):
    path = save(tmp_path)
    damage(tmp_path / "weights.data")
    refused(path, message)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("offset", "-4", "offset"),
        ("offset", "four", "offset"),
        ("offset", "²", "offset"),
        ("offset", "9" * 30, "too short"),
        ("length", "4", "damaged"),
        ("location", "", "External data"),
        ("location", "a\0b", "External data"),
        ("location", "x" * 5000, "External data"),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_a_damaged_reference_to_external_data(tmp_path, key, value, message):
    path = save(tmp_path)
    set_entry(path, key, value)
    refused(path, message)


def test_external_data_needs_the_path(tmp_path):
    refused(save(tmp_path).read_bytes(), "Pass it by its path")


def checkpoint():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
    return buffer.getvalue()


OTHER_FILES = {
    "is empty": b"",
    "Git LFS pointer": LFS,
    "zip archive, such as a PyTorch checkpoint": checkpoint(),
    "old PyTorch checkpoint": pickle.dumps({"weight": [1.0]}, 2),
    "safetensors": safetensors.numpy.save({"w": np.ones(3)}),
    "GGUF": b"GGUF\x03\0\0\0" + bytes(40),
    "web page": b"<!DOCTYPE html><title>Sign in</title>",
    "not an ONNX model": np.random.default_rng(0).bytes(500),
}


@pytest.mark.parametrize("message", OTHER_FILES)
def test_a_file_that_is_not_onnx(tmp_path, message):
    (tmp_path / "model.onnx").write_bytes(OTHER_FILES[message])
    refused(tmp_path / "model.onnx", f"model.onnx.* {message}", query=["q:1"])


def test_a_missing_file_and_a_folder(tmp_path):
    refused(tmp_path / "absent.onnx", "absent.onnx")
    refused(tmp_path, "is a folder")


def test_a_file_truncated_anywhere():
    data = make().SerializeToString()
    for length in [*range(1, len(data), 7), *range(len(data) - 8, len(data))]:
        refused(data[:length], "truncated")


def test_a_damaged_byte_is_refused_or_compiled_and_never_a_crash():
    small = np.ones((8, 1), "f4")
    data, outcomes = (
        joined("m = Softmax<axis=2>(h)", w0=small, w1=small.T).SerializeToString(),
        set(),
    )
    for position in range(len(data)):
        damaged = bytearray(data)
        damaged[position] ^= (1, 4, 128, 32)[position % 4]
        try:
            ortkv.optimize(bytes(damaged), query=["q"], check=False)
            outcomes.add("compiled")
        except ortkv.Error:
            outcomes.add("refused")
    assert outcomes == {"compiled", "refused"}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(q, absent)", "nothing defines the value 'absent'"),
        ("z = Add(q, a)", "nothing defines the value 'y'"),
        ("e = Add(q, y)  y = Neg(e)", "cycle"),
        ("y = Add(q, a)  y = Neg(q)", "'y' is defined twice"),
        ("q = Neg(a)  y = Neg(q)", "'q' is defined twice"),
        ("y = Frobnicate(q)", "Frobnicate"),
        ("y = local.Absent(q)", "--custom-ops"),
        ("y = MatMul(q)", "MatMul"),
        ("y = Relu(q, a)", "Relu"),
        ("y = Add(q, i1)", "Add"),
        ("y = Concat(q, a)", "Concat"),
        ("y = Concat<axis=5>(q, a)", "Concat"),
        ("y = Softmax<axis=5>(q)", "Softmax"),
        ("y = Transpose<perm=[0,0,1]>(q)", "Transpose"),
        ("y = MatMul(q, odd)", "MatMul"),
    ],
)
def test_an_invalid_graph_is_refused_without_the_self_check(body, message):
    model = graph(body, odd=np.ones((3, 3), "f4"))
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        original(model).run(None, dict.fromkeys("aq", np.ones((1, 2, 8), "f4")))
    refused(model, message, query=["q"], check=False)


@pytest.mark.parametrize(
    "damage",
    [
        lambda weight: setattr(weight, "raw_data", weight.raw_data[:-4]),
        lambda weight: weight.ClearField("raw_data"),
        lambda weight: setattr(weight, "data_type", TensorProto.UNDEFINED),
        lambda weight: setattr(weight, "data_type", 200),
        lambda weight: weight.dims.extend([-1, -1]),
    ],
)
def test_a_damaged_weight(damage):
    model = make()
    damage(model.graph.initializer[0])
    refused(model, "Weight 'b0' is damaged")


@pytest.mark.parametrize("field", ["opset", "ir"])
def test_a_model_newer_than_onnx_runtime(field):
    refused(joined("m = Relu(h)", **{field: 99}), "(?s)99.*[Uu]pgrade", query=["q"], check=False)
