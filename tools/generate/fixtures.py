"""Writes test fixtures in the current file format: python -m tools.generate.fixtures

Run it once for a release. Every later version must open them, so existing ones are left alone.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np

import ortkv
from ortkv import Compression, TwinKV
from tools.graphs import examples

GRAPHS = {"query": examples.field, "split": examples.table, "grow": examples.decoder}
SETTINGS = {
    "keep": Compression(0.5, "knorm", merge=False),
    "budget": Compression(budget=12),
    "merge": Compression(0.25, merge=True),
    "repair": Compression(0.5, "knorm", TwinKV(0.8, window=0, sink=0, recent=0), merge=False),
    "float16": Compression(float16=True),
    "keep_float16": Compression(0.5, float16=True),
}


def feeds_for(mode: str) -> tuple[dict, list[dict]]:
    """The anchors, and each call's feeds. A growing cache is saved after the first call."""
    if mode == "grow":
        return {}, [{"ids": ids} for ids in np.split(examples.tokens(90), [40, 43, 44, 89], 1)]
    if mode == "query":
        anchors, queries = examples.field_feeds(anchors=40)
    else:
        anchors, queries = examples.session(examples.table).partition(examples.table_feeds(40))
    return anchors, [queries]


def write_case(folder: Path, mode: str, bundle: Path, setting: Compression | str | None) -> None:
    """A cache of this bundle, and the answers that it gives from then on."""
    session, (anchors, calls) = ortkv.Session(bundle), feeds_for(mode)
    cache = session.prime(anchors, setting)
    if mode == "grow":
        session.step(cache, calls.pop(0))
    folder.mkdir(exist_ok=True)
    cache.save(folder / "cache.safetensors")
    for index, feeds in enumerate(calls):
        answers = (session.step if mode == "grow" else session.query)(cache, feeds)
        np.savez(folder / f"answers{index}.npz", **answers)


def write_mode(folder: Path, mode: str) -> None:
    """The feeds, then a case for the exact cache and two for each setting: given, and stored."""
    bundle, (anchors, calls) = examples.bundle(GRAPHS[mode]), feeds_for(mode)
    np.savez(folder / "anchors.npz", **anchors)
    for index, feeds in enumerate(calls):
        np.savez(folder / f"call{index}.npz", **feeds)
    plain = bundle.save(folder / "exact" / "bundle")
    write_case(plain.parent, mode, plain, None)
    for name, setting in SETTINGS.items():
        if not (setting.merge and mode == "grow"):
            write_case(folder / name, mode, plain, setting)
            stored = bundle.with_compression(setting).save(folder / f"stored_{name}" / "bundle")
            write_case(stored.parent, mode, stored, "stored")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--into", type=Path, default=Path(__file__).parents[2] / "tests/fixtures")
    root = parser.parse_args().into
    for mode, graph in GRAPHS.items():
        # An archive, because the bundles of one mode repeat most of their files.
        archive = root / f"format{examples.bundle(graph).manifest.format}" / f"{mode}.tar.xz"
        if not archive.exists():
            with tempfile.TemporaryDirectory() as folder:
                write_mode(Path(folder), mode)
                print(shutil.make_archive(str(archive.parent / mode), "xztar", folder))


if __name__ == "__main__":
    main()
