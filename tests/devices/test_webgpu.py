"""The device runtime, computing for real in the WebGPU plugin's memory.

With no GPU it needs a software adapter: see docs/devices.md.
"""

import gc
import itertools
import os
import types
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import onnxruntime as ort
import pytest
from compression import attention_models as models
from runtime import handmade_bundles as handmade
from runtime import test_streams as streams
from runtime import test_windows as windows
from support.graphs import Compiled, graph
from support.sequences import Sequences

import ortkv
from ortkv import Compression, TwinKV, _install
from ortkv._bundle.compared import comparisons
from ortkv._cli import main
from ortkv._runtime.session import engine_of
from tools.graphs import examples as graphs
from tools.graphs.examples import assert_same, decoder, expected, field, field_feeds, tokens
from tools.graphs.oracle import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This bundle was never compared")]


@pytest.fixture(scope="module", autouse=True)
def adapters():
    try:
        name = _install.load_webgpu()
    except ortkv.Error:
        name = None
    if found := [device for device in ort.get_ep_devices() if device.ep_name == name]:
        return found
    return (pytest.fail if os.environ.get("ORTKV_CI") else pytest.skip)("no WebGPU adapter")


@cache
def bundle(graph):
    return ortkv.optimize(graph(), target="portable", check=False, **graphs.ROLES[graph])


@cache
def session(graph):
    return ortkv.Session(bundle(graph), "webgpu")


def places(cache):
    return {tensor.device_name() for tensor in cache.state.tensors().values()}


def assert_steps(session, cache, ids):
    old = cache.length
    wanted = expected(decoder, {"ids": ids})["logits"][:, old:]
    assert_same(session.step(cache, {"ids": ids[:, old:]}), {"logits": wanted})


@pytest.mark.parametrize("chunk", [None, 2])
def test_a_fixed_cache_stays_on_the_device(adapters, chunk):
    options = ort.SessionOptions()
    options.add_provider_for_devices(adapters[:1], {})
    anchors, queries = field_feeds(points=11)
    cache = ortkv.Session(bundle(field), sess_options=options).prime(anchors)
    gc.collect()  # The cache outlives the session that made it.
    assert places(cache) == {"webgpu"}
    assert_same(session(field).query(cache, queries, chunk), expected(field, anchors, queries))


def test_a_cache_grows_forks_and_is_saved(tmp_path):
    steps, ids = session(decoder), tokens(200)
    cache = steps.prime()
    for length in (4, 5, 6, 79, 80, 81, 190):
        assert_steps(steps, cache, ids[:, :length])
    cache.save(tmp_path / "cache")
    for seed, branch in enumerate([cache.fork(), steps.load_cache(tmp_path / "cache"), cache]):
        assert places(branch) == {"webgpu"}
        assert_steps(steps, branch, np.concatenate([ids[:, :190], tokens(2, seed=seed)], 1))


def test_a_window_slides_on_the_device(tmp_path):
    sliding = ortkv.optimize(windows.MODEL, **windows.ROLES, target="portable", check=False)
    steps = ortkv.Session(sliding, "webgpu")
    cache = windows.stepped(steps, 60, 1, 150, 150, 1)
    assert cache.state.store.dropped and places(cache) == {"webgpu"}
    cache.save(tmp_path / "cache")
    for branch in (cache.fork(), steps.load_cache(tmp_path / "cache")):
        windows.stepped(steps, 1, 300, cache=branch)
    small = steps.compress(cache, Compression(budget=32, policy="streaming"))
    windows.stepped(steps, 2, cache=small)


def test_threads_step_forks_at_once():
    steps, prefix = session(decoder), tokens(70)
    assert_steps(steps, cache := steps.prime(), prefix)

    def work(seed):
        fork, ids = cache.fork(), np.concatenate([prefix, tokens(16, seed=seed)], 1)
        for length in range(72, 87, 2):
            steps.step(fork, {"ids": ids[:, length - 2 : length]})
        return fork, np.concatenate([ids, prefix[:, :1]], 1)

    with ThreadPoolExecutor(4) as pool:
        for fork, ids in list(pool.map(work, range(4))):
            assert_steps(steps, fork, ids)


def test_a_cache_that_is_written_in_place(tmp_path):
    steps = ortkv.Session(handmade.written_sum(tmp_path), "webgpu")
    x, cache = np.float32(tokens(4400).reshape(2, 1, -1, 2)), steps.prime()
    for start, stop in itertools.pairwise([0, 3, 4, 100, 2200]):
        result = steps.step(cache, {"x": x[:, :, start:stop]})["y"]
        np.testing.assert_array_equal(result, x.cumsum(2)[:, :, start:stop])
        with pytest.raises(ortkv.GuardError):
            steps.query(cache, {"x": x[:, :, :9] + np.inf})
    assert places(cache) == {"webgpu"}
    np.testing.assert_array_equal(cache.tensors()["keys"], x)


@pytest.mark.parametrize(
    "last", ["Conv(c, pointwise)", "Softmax<axis=1>(c)", "ConvTranspose(c, pointwise)"]
)
def test_kernels_get_through_steps_in_which_no_row_becomes_final(last):
    weights = {"k7": streams.WEIGHTS["k7"], "pointwise": streams.WEIGHTS["k2"][:, :, :1]}
    model = graph(f"c = Conv<pads=[3,3]>(x, k7)  y = {last}", "float[B,2,T] x", **weights)
    compiled, x = Compiled(model, grow={"x": 2}, target="portable"), streams.signal(20)
    compiled.session = ortkv.Session(compiled.bundle, "webgpu")
    found = streams.finished(compiled, compiled.session.prime(), x, [1, 2, 9])
    assert_close(found, compiled.original.run(None, {"x": x})[0])


@pytest.mark.parametrize("name", streams.MODELS)
def test_a_stream_keeps_its_state_on_the_device(name, tmp_path):
    compiled = streams.stream(streams.MODELS[name][0], target="portable")
    steps, x = ortkv.Session(compiled.bundle, "webgpu"), streams.signal(24)
    cache, pieces = steps.prime(), np.split(x, [0, 1, 2, 2, 9], 2)
    first = [steps.step(cache, {"x": piece})["y"] for piece in pieces[:-1]]
    cache.save(tmp_path / "cache")
    for branch in (cache.fork(), steps.load_cache(tmp_path / "cache"), cache):
        rows = [*first, steps.step(branch, {"x": pieces[-1]})["y"]]
        assert places(branch) <= {"webgpu"}
        rows.append(steps.flush(branch)["y"])
        assert_close(np.concatenate(rows, 2), compiled.original.run(None, {"x": x})[0])


@pytest.mark.parametrize("name", ["cut off", "two delays"])
def test_a_stream_takes_and_gives_pytorch_tensors(name):
    import torch

    compiled = streams.stream(streams.MODELS[name][0], target="portable")
    steps, x = ortkv.Session(compiled.bundle, "webgpu"), streams.signal(12)
    cache = steps.prime()
    rows = [steps.step(cache, {"x": p})["y"] for p in torch.from_numpy(x).split([0, 1, 11], 2)]
    assert places(cache) == {"webgpu"}
    joined = torch.cat([*rows, steps.flush(cache.fork())["y"]], 2)
    assert_close(joined.numpy(), compiled.original.run(None, {"x": x})[0])


@pytest.mark.parametrize("dtype", ["float16", "int64", "bool"])
def test_rows_of_other_types_move(dtype):
    device, x = engine_of(session(decoder)).device, tokens(30).reshape(2, 10, 3).astype(dtype)
    block = device.resized([x[:, :7].copy()], 1, 5, 16)
    device.write_rows(block, 1, 5, [device.place(x[:, 5:])])
    np.testing.assert_array_equal(block[0].numpy(), np.pad(x, [(0, 0), (0, 6), (0, 0)]))


@pytest.mark.parametrize(
    "setting", [Compression(0.3, "knorm", TwinKV(0.6, 1, 1, 2)), Compression(0.3, "farthest")]
)
def test_compression_chooses_as_on_the_cpu(setting):
    anchors, points = {"anchors": models.normal(1, 60, 8)}, {"points": models.normal(1, 5, 8)}
    sessions = [ortkv.Session(models.bundle("field", "portable"), p) for p in ("cpu", "webgpu")]
    caches = [one.prime(anchors, setting) for one in sessions]
    assert places(caches[1]) == {"webgpu"}
    assert_same(sessions[1].query(caches[1], points), sessions[0].query(caches[0], points))


def test_a_plugin_that_would_repair_wrongly_is_refused(monkeypatch):
    installed = [types.SimpleNamespace(version="0.5.0")]
    monkeypatch.setattr("importlib.metadata.distributions", lambda **_: installed)
    steps = ortkv.Session(models.bundle("field", "portable"), "webgpu")
    with pytest.raises(ortkv.Error, match="computes TwinKV's repair wrongly"):
        steps.prime({"anchors": models.normal(1, 60, 8)}, Compression(0.3, "knorm", TwinKV()))


def test_a_budget_stands_as_on_the_cpu():
    x, results = models.normal(1, 40, 8), []
    for provider in ("cpu", "webgpu"):
        steps = ortkv.Session(models.bundle("decoder", "portable"), provider)
        cache = steps.prime({}, Compression(budget=16, policy="streaming"))
        for start, stop in itertools.pairwise([0, 30, *range(31, 40)]):
            feeds = {"x": x[:, start:stop], "mask": np.ones((1, stop - start), np.int64)}
            result = steps.step(cache, feeds)
        results.append(result)
    assert places(cache) == {"webgpu"}
    assert_same(results[1], results[0])


@pytest.mark.parametrize("name", ["padded", "windowed", "cross", "hybrid"])
def test_a_cache_is_truncated_and_selected(name):
    run = Sequences(name, "portable", device="webgpu").step(9, 1)
    run.truncate(6).step(1, 2).select([1, 1, 0]).step(1).truncate(7).select([2, 0, 0]).step(2)
    assert places(run.cache) == {"webgpu"}


def test_the_fused_attention_that_it_gets_wrong_is_refused():
    with pytest.raises(ortkv.Error, match="target='portable'"):
        ortkv.Session(models.bundle("field"), "webgpu")


def test_a_bundle_says_that_it_was_never_compared_there():
    unchecked = ortkv.optimize(
        field(seed=5), target=None, providers="webgpu", check=False, **graphs.ROLES[field]
    )
    with pytest.warns(UserWarning, match="never compared with its original on WebGpu"):
        ortkv.Session(unchecked, "webgpu")


def test_verify_compares_on_the_device_and_records_it(tmp_path):
    folder, model = bundle(field).save(tmp_path / "bundle"), tmp_path / "model.onnx"
    model.write_bytes(field().SerializeToString())
    assert main(["verify", str(folder), str(model), "--device", "webgpu"]) == 0
    assert list(comparisons(ortkv.Bundle.load(folder).manifest)) == ["WebGpuExecutionProvider"]
