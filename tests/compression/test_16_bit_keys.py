"""A model in 16 bits keeps them through compression."""

import numpy as np
import onnxruntime as ort
import pytest
from attention_models import decoder_model, field_model, normal

import ortkv
from ortkv import Compression, TwinKV
from ortkv._compression.stored import with_compression
from tools.graphs.oracle import relative_error

PRECISIONS = ["float16", "bfloat16"]


def compiled(model, precision, **roles):
    return ortkv.optimize(model, **roles, target="cuda", precision=precision, check=False)


def keys_of(session, cache):
    return cache.tensors()[session.manifest.attention[0].keys]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_merging_equal_keys_changes_only_the_rounding(precision):
    bundle = compiled(field_model(), precision, query=["points"])
    session, points = ortkv.Session(bundle, threads=1), {"points": normal(1, 5, 8)}
    whole = session.prime({"anchors": np.repeat(normal(1, 10, 8), 4, 1)})
    small = session.compress(whole, Compression(0.25, "farthest", merge=True, float16=True))
    assert (keys_of(session, small).dtype.name, keys_of(session, small).shape[2]) == (precision, 10)
    wanted, found = (session.query(cache, points)["y"] for cache in (whole, small))
    assert relative_error(found, wanted) < 0.02


@pytest.mark.parametrize("precision", PRECISIONS)
def test_eviction_keeps_the_very_same_keys(precision):
    session = ortkv.Session(
        compiled(decoder_model(), precision, grow={"x": 1, "mask": 1}), threads=1
    )
    feeds = {"x": normal(2, 40, 8), "mask": np.ones((2, 40), np.int64)}
    whole, small = session.prime(), session.prime({}, Compression(0.5, "snapkv", TwinKV(0.6, 1)))
    for cache in (whole, small):
        session.step(cache, feeds)
    positions = small.tensors()[session.manifest.attention[0].positions]
    kept = np.take_along_axis(keys_of(session, whole), positions[..., None], 2)
    assert positions.shape[2] == 20 and keys_of(session, small).tobytes() == kept.tobytes()


def test_a_stored_setting_takes_16_bits():
    bundle = compiled(field_model(), "float16", query=["points"])
    bundle = with_compression(bundle, Compression(0.5, "knorm", merge=False))
    session, stored = ortkv.Session(bundle, threads=1), bundle.manifest.compression
    whole, pair = session.prime({"anchors": normal(1, 20, 8)}), bundle.manifest.attention[0]
    graph = ort.InferenceSession(bundle.graph_path("compress"), providers=["CPUExecutionProvider"])
    feeds = {value.name: whole.tensors()[value.name] for value in graph.get_inputs()}
    (keys,) = graph.run([stored.outputs[pair.keys]], feeds)
    assert keys.tobytes() == keys_of(session, session.compress(whole, "stored")).tobytes()
