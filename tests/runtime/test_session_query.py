"""prime, query and stream: chunks, feeds, threads and providers."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

import ortkv
from tools.graphs import examples as graphs
from tools.graphs.examples import assert_same, coupled, expected, field, field_feeds, lookup


@pytest.fixture
def session():
    return graphs.session(field)


@pytest.mark.parametrize("chunk", [None, 1, 3, 64])
@pytest.mark.parametrize(("points", "probes"), [(7, 3), (1, 9), (0, 2), (0, 0)])
def test_any_chunk_size_and_lengths(placement, session, chunk, points, probes):
    anchors, queries = field_feeds(points, probes)
    result = session.query(session.prime(anchors), queries, chunk)
    assert_same(result, expected(field, anchors, queries))


def test_earlier_results_stay_intact(placement, session):
    anchors, _ = field_feeds()
    cache = session.prime(anchors)
    calls = [field_feeds(rows, rows, seed=seed)[1] for seed, rows in enumerate([4, 1, 7, 4, 4])]
    results = [session.query(cache, queries) for queries in calls]
    for result, queries in zip(results, calls, strict=True):
        assert_same(result, expected(field, anchors, queries))


def test_changing_a_result_leaves_the_cache_alone(session):
    anchors, queries = field_feeds()
    cache = session.prime(anchors)
    for array in [*session.query(cache, queries).values(), *cache.outputs.values()]:
        array[...] = 0
    assert_same(session.query(cache, queries), expected(field, anchors, queries))
    assert not any(array.flags.writeable for array in cache.tensors().values())


def test_the_default_chunk_bounds_a_large_call(session):
    rows = session.default_chunk * 2 + 5
    anchors, queries = field_feeds(rows, 3, batch=1)
    seen = []
    result = session.query(session.prime(anchors), queries, progress=lambda *at: seen.append(at))
    assert_same(result, expected(field, anchors, queries))
    assert len(seen) == 3
    assert seen[-1] == (rows + 3, rows + 3)


def test_stream_yields_query_rows_only(session):
    anchors, _ = field_feeds()
    cache = session.prime(anchors)
    items = [field_feeds(rows, 2, seed=rows)[1] for rows in (4, 1, 7)]
    for part, queries in zip(list(session.stream(cache, iter(items))), items, strict=True):
        whole = expected(field, anchors, queries)
        assert_same(part, {"joined": whole["joined"][:, 5:], "probed": whole["probed"]})
    assert_same(cache.outputs, {"mean": whole["mean"]})


def test_chunks_are_refused_where_rows_meet():
    session = graphs.session(coupled)
    anchors, queries = {"anchors": np.eye(4, dtype="f")}, {"points": np.eye(4, dtype="f")[:3]}
    cache = session.prime(anchors)
    assert session.default_chunk is None
    assert_same(session.query(cache, queries), expected(coupled, anchors, queries))
    with pytest.raises(ortkv.Error, match="across_queries"):
        session.query(cache, queries, chunk=2)
    with pytest.raises(ortkv.Error, match="across_queries"):
        session.stream(cache, [queries])


@pytest.mark.parametrize("chunk", [0, -1, 2.5, "4", True])
def test_bad_chunk_sizes(session, chunk):
    anchors, queries = field_feeds()
    with pytest.raises(ortkv.Error, match="`chunk` must be"):
        session.query(session.prime(anchors), queries, chunk)


def test_anchors_may_be_changed_or_freed_after_prime(session):
    anchors, queries = field_feeds()
    wanted, cache = expected(field, anchors, queries), session.prime(anchors)
    anchors["anchors"][...] = np.nan
    del anchors
    gc.collect()
    assert_same(session.query(cache, queries), wanted)


def _read_only(array, path):
    array = array.copy()
    array.flags.writeable = False
    return array


def _mapped(array, path):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def _unaligned(array, path):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


LAYOUTS = {
    "transposed": lambda array, path: np.asfortranarray(array),
    "strided": lambda array, path: np.repeat(array, 2, axis=1)[:, ::2],
    "reversed": lambda array, path: array[:, ::-1].copy()[:, ::-1],
    "big-endian": lambda array, path: array.astype(">f4"),
    "float64": lambda array, path: array.astype(np.float64),
    "list": lambda array, path: array.tolist(),
    "OrtValue": lambda array, path: ort.OrtValue.ortvalue_from_numpy(array),
    "read-only": _read_only,
    "mapped": _mapped,
    "unaligned": _unaligned,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_arrays_as_they_come(session, tmp_path, layout):
    feeds = field_feeds()
    anchors, queries = (
        {name: LAYOUTS[layout](array, tmp_path / f"{name}.npy") for name, array in side.items()}
        for side in feeds
    )
    for chunk in (None, 2):
        assert_same(session.query(session.prime(anchors), queries, chunk), expected(field, *feeds))


def test_integers_are_converted_unless_values_would_be_lost():
    session, anchors = graphs.session(lookup), {"shift": np.ones(4, "f")}
    cache, wanted = session.prime(anchors), expected(lookup, anchors, {"ids": np.array([1, 5])})
    for dtype in (np.int32, np.uint8, np.float64):
        assert_same(session.query(cache, {"ids": np.array([1, 5], dtype)}), wanted)
    for ids in ([1.5], [np.nan], np.array([2**63], np.uint64), [1j], ["1"]):
        with pytest.raises(ortkv.Error, match="'ids' takes int64"):
            session.query(cache, {"ids": ids})
    with pytest.raises(ortkv.Error, match="float32 cannot hold"):
        session.prime({"shift": np.full(4, 1e300)})
    with pytest.raises(ortkv.Error, match="'ids' indexes 6 rows, but holds 6"):
        session.query(cache, {"ids": [6]})
    assert_same(session.query(cache, {"ids": [1, 5]}), wanted)


def test_an_optional_anchor():
    session, queries = graphs.session(lookup), {"ids": np.array([0, 3])}
    for extra in ({}, {"scale": np.full(4, 9, "f")}):
        anchors = {"shift": np.ones(4, "f"), **extra}
        assert_same(
            session.query(session.prime(anchors), queries), expected(lookup, anchors, queries)
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gain": None}, r"Missing input 'gain'. Expected: 'points' float32 \[.*, 4\]"),
        ({"gain": None, "gian": 0}, "Unknown input 'gian'. Did you mean 'gain'"),
        ({"anchors": 0}, r"'anchors' is an anchor.*prime\(\) again"),
        (
            {"points": np.zeros((2, 7, 5))},
            r"'points' has shape \[2, 7, 5\], but must have \[.*, 4\]",
        ),
        ({"points": np.zeros((7, 4))}, "must have 3 axes"),
        ({"probes": np.zeros((1, 3, 4))}, "is 2 in the cache"),
        ({"points": [[1], [2, 3]]}, "cannot be read as an array"),
    ],
)
def test_bad_feeds_are_explained(session, change, message):
    anchors, queries = field_feeds()
    queries = {name: value for name, value in (queries | change).items() if value is not None}
    with pytest.raises(ortkv.Error, match=message):
        session.query(session.prime(anchors), queries)


def test_unequal_rows_get_one_error_at_any_chunk_size(session):
    anchors, queries = field_feeds(points=6)
    cache, messages = session.prime(anchors), set()
    for chunk in (None, 1, 3, 100):
        with pytest.raises(ortkv.Error, match="'points' and 'gain' share their rows") as caught:
            session.query(cache, {**queries, "gain": queries["gain"][:, :3]}, chunk)
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_a_cache_of_another_model_is_refused(session):
    anchors, queries = field_feeds()
    other = ortkv.Session(ortkv.optimize(field(seed=5), check=False, **graphs.ROLES[field]))
    with pytest.raises(ortkv.Error, match="another bundle"):
        session.query(other.prime(anchors), queries)
    twin = graphs.session(field)
    cache = twin.prime(anchors)
    assert_same(session.query(cache, queries), twin.query(cache, queries))


@pytest.mark.parametrize("shared", [False, True])
def test_eight_threads(placement, session, shared):
    common = session.prime(field_feeds()[0])

    def work(seed):
        anchors = field_feeds(seed=1 if shared else seed)[0]
        cache = common if shared else session.prime(anchors)
        calls = [field_feeds(1 + i % 5, 2, seed=100 * seed + i)[1] for i in range(25)]
        return [(session.query(cache, queries), anchors, queries) for queries in calls]

    with ThreadPoolExecutor(8) as pool:
        for results in pool.map(work, range(8)):
            for result, anchors, queries in results:
                assert_same(result, expected(field, anchors, queries))


def test_cuda_that_is_not_usable_is_an_error(monkeypatch):
    if ort.get_device() == "GPU":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ortkv.Error, match="CUDAExecutionProvider"):
        graphs.session(field, providers=[("CUDAExecutionProvider", {"device_id": 99})])


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_cuda_that_is_listed_but_falls_back_is_an_error(monkeypatch):
    listed = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(ort, "get_available_providers", lambda: listed)
    with pytest.raises(ortkv.Error, match="CUDAExecutionProvider"):
        graphs.session(field, providers=listed, provider_options=[{"device_id": 99}, {}])


def test_other_bad_providers():
    with pytest.raises(ortkv.Error, match="Did you mean 'CPUExecutionProvider'"):
        graphs.session(field, providers=["CpuExecutionProvider"])
    with pytest.raises(ortkv.Error, match="trt_cuda_graph_enable"):
        graphs.session(
            field, providers=[("TensorrtExecutionProvider", {"trt_cuda_graph_enable": 1})]
        )


def test_querying_imports_nothing_that_compiles(tmp_path):
    script = f"""
import sys, ortkv
assert not {{"numpy", "onnxruntime"}} & set(sys.modules)
session = ortkv.Session({str(graphs.bundle(lookup).save(tmp_path / "bundle"))!r})
session.prime({{"shift": [1, 2, 3, 4]}}).save({str(tmp_path / "cache")!r})
session.query(session.load_cache({str(tmp_path / "cache")!r}), {{"ids": [1]}})
print(sorted({{"torch", "onnx", "onnx_ir", "ortkv_passes", "ortkv_models"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
