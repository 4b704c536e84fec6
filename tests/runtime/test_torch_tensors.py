"""PyTorch tensors through DLPack, and the torch.nn.Module wrapper."""

import handmade_bundles as handmade
import numpy as np
import pytest

import ortkv
from ortkv._runtime.ort.binding import Binding
from tools.graphs import examples as graphs
from tools.graphs.build import parse
from tools.graphs.examples import (
    assert_same,
    decoder,
    expected,
    field,
    field_feeds,
    table,
    table_feeds,
)

torch = pytest.importorskip("torch")


def tensors(feeds):
    return {name: torch.from_numpy(array) for name, array in feeds.items()}


def arrays(results):
    values = results.values() if isinstance(results, dict) else results
    assert all(isinstance(value, torch.Tensor) for value in values)
    return [value.numpy() for value in values]


@pytest.mark.parametrize("chunk", [None, 2])
@pytest.mark.parametrize("probes", [0, 3])
def test_tensors_in_and_out(placement, chunk, probes):
    session, (anchors, queries) = graphs.session(field), field_feeds(probes=probes)
    given = tensors(queries)
    given["points"] = given["points"].transpose(0, 1).contiguous().transpose(0, 1).requires_grad_()
    given["gain"] = given["gain"].double()
    result = session.query(session.prime(tensors(anchors)), given, chunk)
    assert_same(arrays(result), expected(field, anchors, queries))


def test_nothing_is_copied(placement, monkeypatch):
    session, (anchors, queries) = graphs.session(field), field_feeds()
    cache, given, addresses, real = session.prime(anchors), tensors(queries), [], Binding.run

    def spy(self, feeds, options):
        results = real(self, feeds, options)
        for value in (*feeds.values(), *results.values()):
            addresses.append(
                value.ctypes.data if isinstance(value, np.ndarray) else value.data_ptr()
            )
        return results

    monkeypatch.setattr(Binding, "run", spy)
    result = session.query(cache, given)
    assert given["points"].data_ptr() in addresses
    assert result["probed"].data_ptr() in addresses


def test_bfloat16(placement, tmp_path):
    session = ortkv.Session(handmade.passing_through(tmp_path))
    cache = session.prime({"a": torch.zeros(2), "h": torch.tensor([4, 8], dtype=torch.bfloat16)})
    y = session.query(cache, {"x": torch.ones(1, 2)})["y"]
    assert (y.dtype, y.tolist()) == (torch.bfloat16, [[5, 9]])


@pytest.mark.parametrize("chunk", [None, 2])
def test_booleans(placement, chunk):
    text = "g (bool[1] a, bool[Q] x) => (bool[Q] y) { b = Not(a)  y = Xor(b, x) }"
    session = ortkv.Session(ortkv.optimize(parse(text), query=["x"], check=False))
    cache = session.prime({"a": torch.tensor([False])})
    y = session.query(cache, {"x": torch.tensor([True, False, True])}, chunk)["y"]
    assert (y.dtype, y.tolist()) == (torch.bool, [False, True, False])


def test_steps_and_the_uncached_answer(placement):
    session, feeds = graphs.session(decoder), {"ids": graphs.tokens(5)}
    assert_same(arrays(session.step(session.prime(), tensors(feeds))), expected(decoder, feeds))
    session, feeds = graphs.session(table), table_feeds()
    for value in (1, 5000):
        feeds["rows"][-1, 0] = value
        assert_same(arrays(session.run(None, tensors(feeds))), expected(table, feeds))
    assert session.fallbacks == 1


def test_the_module_fits_an_evaluation_loop():
    from ortkv.torch import CachedModule

    module = CachedModule(graphs.bundle(field), threads=1).to("cpu").eval()
    anchors = field_feeds()[0]
    with torch.inference_mode():
        for seed in range(3):
            queries = field_feeds(seed=seed)[1]
            results = module(torch.from_numpy(anchors["anchors"]), **tensors(queries))
            assert_same(arrays(results), expected(field, anchors, queries))
    assert (module.session().hits, module.session().misses) == (2, 1)
    with pytest.raises(ortkv.Error, match="once"):
        module(results[0], anchors=results[0])
    feeds = table_feeds()
    assert isinstance(CachedModule(graphs.session(table))(*tensors(feeds).values()), torch.Tensor)
    assert list(CachedModule(graphs.bundle(table), as_dict=True)(**tensors(feeds))) == ["y"]
