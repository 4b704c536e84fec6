"""The differential test on graphs with searches and other work on pairs, in very small tiles."""

import random

import pytest

from ortkv_passes.lower import tiles
from tools.checks.fuzz import differential, pairs

SEEDS = [
    pytest.param(range(60), id="some"),
    pytest.param(range(60, 600), id="more", marks=pytest.mark.slow),
]
TARGETS = ["onnxruntime", "portable", "onnxruntime", "cuda"]


@pytest.mark.parametrize("seeds", SEEDS)
def test_a_bundle_equals_its_original(seeds, monkeypatch):
    monkeypatch.setattr(differential, "STEPS", [*differential.STEPS, *pairs.ANY * 8])
    compiled = 0
    for seed in seeds:
        rng = random.Random(seed)
        for name in ("TILE_BYTES", "_TILE_BYTES_ON_A_DEVICE"):
            monkeypatch.setattr(tiles, name, rng.choice([1, 200, 700]))
        case = differential.generate(rng, rng.choice(["query", "query", "split"]))
        try:
            compiled += differential.check(case, rng, TARGETS[seed % 4])[1]["compiled"]
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert compiled > 0.8 * len(seeds)
