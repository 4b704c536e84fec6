"""What the runtime asks of the real CUDA provider. No kernel computes here."""

import sys
import threading
import types
import warnings
from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np
import onnxruntime as ort
import pytest
from attention_graphs import feeds_for, fixed, growing
from runtime import handmade_bundles as handmade

import ortkv
from ortkv import Compression, TwinKV
from ortkv._compression.policies import BUILT_IN
from ortkv._runtime.ort.binding import Binding
from ortkv._runtime.session import engine_of
from ortkv._twinkv.node import MODEL_PATH, settings
from tools.checks import dry_cuda
from tools.checks.dry_cuda import phase

pytestmark = pytest.mark.dry_cuda


@cache
def compiled(make, mask, precision="float16"):
    model, roles = make(mask, window=1000)
    return model, ortkv.optimize(model, **roles, target="cuda", precision=precision, check=False)


def on_cuda(bundle, **options):
    with warnings.catch_warnings(action="ignore"):
        return ortkv.Session(bundle, [("cuda", options)])


def decode(mask, **options):
    model, bundle = compiled(growing, mask)
    session = on_cuda(bundle, **options)
    cache, row = session.prime(), feeds_for(model, B=2, T=1)
    session.step(cache, feeds_for(model, B=2, T=1000))
    for name in ("first", "second", "third", "warm"):
        with phase(name):
            session.step(cache, row)
    with phase("fork"):
        fork = cache.fork()
    store = cache.state.store
    with phase("grow"):
        session.step(cache, feeds_for(model, B=2, T=100))
    assert cache.state.store is not store
    for _ in range(4):
        with phase("other cache"):
            session.step(fork, row)
    return cache.nbytes


@pytest.mark.parametrize("mask", ["causal", "windowed"])
def test_a_step_waits_once_and_the_cache_never_leaves_its_device(mask):
    trace = dry_cuda.run(decode, mask, device_id=1)
    warm = trace["warm"]
    assert [wait.name for wait in warm.of("wait")] == ["stream"]
    assert len(warm.of("copy", "download")) <= 3 and not warm.memcpy_nodes
    assert not warm.of("allocate") and warm.bytes("copy") < trace.result / 10
    assert not trace["fork"].of("copy", "download")
    assert trace["fork"].bytes("copy", "upload") < 200
    assert trace["grow"].bytes("copy", "upload") < trace.result / 8
    for part in trace.phases.values():
        assert not part.of("wait", "device")
        assert {e.device for e in part.of("launch") + part.of("allocate")} == {1}


def test_steps_of_one_shape_replay():
    trace = dry_cuda.run(decode, "causal", enable_cuda_graph=True)
    assert not trace["second"].of("graph") and trace["third"].of("graph", "capture")
    assert [event.name for event in trace["warm"].of("graph")] == ["replay"]
    assert not trace["warm"].of("launch")
    assert not trace["grow"].of("graph")
    assert len(trace["other cache"].of("graph", "capture")) == 1


def test_a_bundle_that_cannot_replay_is_refused():
    with pytest.raises(ortkv.Error, match="enable_cuda_graph"):
        on_cuda(compiled(fixed, "none")[1], enable_cuda_graph=True)


def summed(folder):
    session = on_cuda(handmade.written_sum(folder))
    cache, x = session.prime(), np.ones((4, 1, 300, 2), np.float32)
    session.step(cache, {"x": x[:, :, :1]})
    session.step(cache, {"x": x})
    with phase("step"):
        session.step(cache.fork(), {"x": x})


def test_guards_come_down_in_one_copy(tmp_path):
    step = dry_cuda.run(summed, tmp_path)["step"]
    assert len(step.of("copy", "download")) == 2


def append():
    device = engine_of(on_cuda(compiled(growing, "causal")[1])).device
    block, new = (device.block(2, (8, 4, n, 64), np.dtype("float16")) for n in (4096, 1))
    device.write_rows(block, 2, 5, new)
    with phase("append"):
        device.write_rows(block, 2, 6, new)


def test_appended_rows_are_written_in_place_by_many_threads():
    appending = dry_cuda.run(append)["append"]
    assert appending.bytes("copy") < 100 and not appending.memcpy_nodes
    scatters = [e for e in appending.of("launch") if "ScatterElements" in e.name]
    assert len(scatters) == 2 and all(launch.grid[0] > 1 for launch in scatters)


def chunks():
    model, bundle = compiled(fixed, "none")
    session, feeds = on_cuda(bundle), feeds_for(model, B=1, A=64, Q=400)
    cache, both = session.prime({"anchors": feeds.pop("anchors")}), threading.Barrier(2, timeout=20)
    session.get_providers()  # Opening a graph waits for the device.

    def run(*arguments, real=Binding.run):
        both.wait()
        return real(*arguments)

    with phase("query"), mock.patch.object(Binding, "run", run):
        session.query(cache, feeds, 100)
    limits = ({}, {"gpu_mem_limit": 1 << 28}, {"gpu_mem_limit": 1 << 27})
    sessions = [on_cuda(bundle, **options) for options in limits]
    return engine_of(session).device.memory, [one.default_chunk for one in sessions]


def test_two_chunks_are_under_way_and_their_size_follows_the_memory():
    trace = dry_cuda.run(chunks)
    assert len(trace["query"].of("copy", "download")) == 4
    assert not trace["query"].of("wait", "device")
    memory, (whole, limited, halved) = trace.result
    assert memory == 40 << 30 and whole > limited == 2 * halved


def run_told_not_to_wait():
    (model, bundle), options = compiled(fixed, "none"), ort.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    session, feeds = on_cuda(bundle), feeds_for(model, B=1, A=8, Q=8)
    session.run(None, feeds)
    with phase("run"):
        session.run(None, feeds, options)


def test_a_call_is_complete_when_it_returns():
    assert dry_cuda.run(run_told_not_to_wait)["run"].of("wait", "stream")


def tf32(**options):
    session = on_cuda(compiled(fixed, "none")[1], **options)
    given = engine_of(session).graph("query").session.get_provider_options()
    return given["CUDAExecutionProvider"]["use_tf32"]


def test_tf32_is_off_unless_asked_for():
    assert (dry_cuda.run(tf32).result, dry_cuda.run(tf32, use_tf32=1).result) == ("0", "1")


def with_no_refusal(*arguments, real=Binding.run):
    """A status that no kernel computed holds whatever was in its memory."""
    return {name: 0 * x if "status" in name else x for name, x in real(*arguments).items()}


def compress(make, mask, precision, setting):
    model, bundle = compiled(make, mask, precision)
    session, feeds = on_cuda(bundle), feeds_for(model, B=2, A=512, T=512, Q=16)
    if make is fixed:
        sample = {"points": feeds.pop("points")}
        cache = session.prime(feeds)
    else:
        session.prime({}, setting)  # An empty cache takes every setting too.
        sample = feeds_for(model, B=2, T=16)
        session.step(cache := session.prime(), feeds)
    with mock.patch.object(Binding, "run", with_no_refusal):
        session.compress(cache, setting, sample=sample)  # Opening a graph uploads its constants.
        with phase("compress"):
            smaller = session.compress(cache, setting, sample=sample)
    keys = smaller.tensors()[bundle.manifest.attention[0].keys]
    return cache.nbytes, (keys.dtype.name, keys.shape[2])


REPAIR = TwinKV(keep_twins=True)
MORE_SETTINGS = [
    (growing, "padded", "bfloat16", Compression(0.5, "snapkv", REPAIR)),
    (growing, "padded", None, Compression(0.5, "streaming", float16=True)),
    *((fixed, "none", "float16", Compression(0.5, policy)) for policy in BUILT_IN),
]
SETTINGS = [
    (fixed, "added by key", "float16", Compression(0.5, "farthest", REPAIR, merge=True)),
    *(pytest.param(*case, marks=pytest.mark.slow) for case in MORE_SETTINGS),
]


@pytest.mark.parametrize(("make", "mask", "precision", "setting"), SETTINGS)
def test_compression_stays_on_the_device(make, mask, precision, setting):
    trace = dry_cuda.run(compress, make, mask, precision, setting)
    work, (size, keys) = trace["compress"], trace.result
    assert not work.memcpy_nodes and not work.oversized
    assert work.bytes("copy", "upload") + work.bytes("copy", "download") < size / 8
    assert keys == (precision or "float16", 256)


def repair():
    session = ort.InferenceSession(MODEL_PATH, providers=["CUDAExecutionProvider"])
    keys, retained = np.ones((1, 2, 600, 8), np.float32), np.arange(300).reshape(1, 1, -1)
    with phase("repair"):
        for rows in (retained, retained[..., :0]):
            session.run(None, {"keys": keys, "retained": rows} | settings(keep_twins=True))


def test_the_twinkv_function_has_no_memcpy_node():
    work = dry_cuda.run(repair)["repair"]
    assert work.operators("CUDA")["Loop"] == 2 and not work.memcpy_nodes


class Pretence(types.ModuleType):
    """As much of PyTorch or CuPy as ortkv uses, with their rules on the current device."""

    def __init__(self, name):
        super().__init__(name)
        self.current, self.log = 0, []
        stream = types.SimpleNamespace(synchronize=lambda: self.log.append(f"wait {self.current}"))
        names = (
            ("device", "current_stream") if name == "torch" else ("Device", "get_current_stream")
        )
        self.cuda = types.SimpleNamespace(**{names[0]: self.using, names[1]: lambda: stream})
        self.Tensor = type("Tensor", (PretendedTensor,), {"__module__": name, "library": self})

    @contextmanager
    def using(self, index):
        before, self.current = self.current, index
        yield
        self.current = before

    def from_dlpack(self, value):
        assert value.__dlpack_device__() == (2, self.current)
        return self.Tensor(value)


class PretendedTensor:
    dtype, flags = "float32", types.SimpleNamespace(c_contiguous=True)

    def __init__(self, value):
        self.value, self.shape = value, value.shape()
        self.__dlpack_device__ = value.__dlpack_device__

    def __dlpack__(self, stream=None):
        self.library.log.append(f"export {self.library.current} for stream {stream}")
        return self.value.__dlpack__()


def tensors_on_the_second_gpu(name):
    model, bundle = compiled(fixed, "none")
    session, feeds = on_cuda(bundle, device_id=1), feeds_for(model, B=1, A=64, Q=9)
    cache, library = session.prime({"anchors": feeds["anchors"]}), Pretence(name)
    points = library.Tensor(ort.OrtValue.ortvalue_from_numpy(feeds["points"], "cuda", 1))
    session.query(cache, {"points": feeds["points"]})
    with mock.patch.dict(sys.modules, {name: library}), phase("query"):
        y = session.query(cache, {"points": points})["y"]
    return library.log, library.current, y.__dlpack_device__()


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_tensors_wait_for_their_own_stream_on_their_own_device(name):
    trace = dry_cuda.run(tensors_on_the_second_gpu, name)
    assert trace.result == (["wait 1", "export 1 for stream -1", "wait 1"], 0, (2, 1))
    query = trace["query"]
    assert (
        not query.of("copy", "upload") + query.of("copy", "download") + query.of("wait", "device")
    )
