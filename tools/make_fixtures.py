"""Writes the runtime's scatter graph, and the test fixtures of the current file format.

    python tools/make_fixtures.py [--replace]

Every later version must open a released format's fixtures, so existing ones are left alone.
`--replace` is for a format that has not been released.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from ortkv._manifest import FORMAT
from ortkv._runtime.device import SCATTER

import ortkv

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS / "runtime"))
import small_graphs as graphs  # noqa: E402

SCATTER_GRAPH = """
<ir_version: 8, opset_import: ["": 13]>
scatter (uint8[H, W] data, int64[N, 1] lines, uint8[N, W] updates) => (uint8[H, W] updated) {
    updated = ScatterND(data, lines, updates)
}
"""


def write_fixture(folder: Path) -> None:
    """A bundle, a cache, some queries, and the original graph's outputs for them."""
    graph = {"query": graphs.field, "split": graphs.table, "grow": graphs.decoder}[folder.name]
    bundle = ortkv.optimize(graph(), **graphs.ROLES[graph])
    session = ortkv.Session(bundle.save(folder / "bundle"))
    if folder.name == "query":
        anchors, feeds = graphs.field_feeds()
        cache, expected = session.prime(anchors), graphs.expected(graph, anchors, feeds)
    elif folder.name == "split":
        whole = graphs.table_feeds(known=6)
        anchors, feeds = session.partition(whole)
        cache, expected = session.prime(anchors), {"y": graphs.expected(graph, whole)["y"][6:]}
    else:
        ids, cache = graphs.tokens(8), session.prime()
        session.step(cache, {"ids": ids[:, :5]})
        feeds = {"ids": ids[:, 5:]}
        expected = {"logits": graphs.expected(graph, {"ids": ids})["logits"][:, 5:]}
    cache.save(folder / "cache.safetensors")
    np.savez(folder / "feeds.npz", **feeds)
    np.savez(folder / "expected.npz", **expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replace", action="store_true")
    replace = parser.parse_args().replace
    onnx.save(onnx.parser.parse_model(SCATTER_GRAPH), SCATTER)
    for mode in ("query", "split", "grow"):
        folder = TESTS / "fixtures" / f"format{FORMAT}" / mode
        if replace or not folder.exists():
            write_fixture(folder)
            print(f"wrote {folder}")


if __name__ == "__main__":
    main()
