"""Loops over tiles, in runtimes other than ONNX Runtime."""

import onnx
import pytest
from support.graphs import Compiled
from test_portable_bundles import RUNTIMES

from ortkv_passes.lower import tiles
from tools.graphs.oracle import assert_close, random_feeds
from tools.graphs.searches import EXPANDED, NEAREST, SQUARED, search_model

BODIES = {
    "search": SQUARED + NEAREST,
    "tiled": EXPANDED + NEAREST,
    "joined": EXPANDED + "a = ReduceMin(d, one)  i = ArgMin<axis=2>(d)  y = Neg(a)",
}


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", BODIES)
def test_a_runtime_gives_the_right_answers(name, runtime, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", 100_000)
    compiled = Compiled(search_model(BODIES[name], k=2), query=["c", "p"], target="portable")
    assert "Loop" in compiled.operators("query")
    feeds = random_feeds(compiled.model, B=2, Q=11, N=50_000 if name == "search" else 3000)
    found = runtime(onnx.load(compiled.bundle.folder / "query.onnx"))(feeds)
    assert_close(list(found), compiled.original.run(None, feeds))
