"""The differential property test. `tools/fuzz.py` is its long mode."""

import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tools.checks.fuzz import streams
from tools.checks.fuzz.differential import MODES, check, generate

quick = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
seeds = st.integers(0, 2**32)


@pytest.mark.parametrize("mode", MODES)
@quick
@given(seed=seeds, target=st.sampled_from(["onnxruntime", "portable", "cuda"]))
def test_a_bundle_equals_its_original(mode, seed, target):
    rng = random.Random(seed)
    check(generate(rng, mode), rng, target)


@pytest.mark.parametrize("mode", MODES)
@quick
@given(seed=seeds)
def test_row_wise_graphs_are_cached_whole(mode, seed):
    rng = random.Random(seed)
    manifest, tally = check(generate(rng, mode, row_wise=True), rng)
    assert manifest is not None, tally
    assert manifest.report["stops"] == []
    assert manifest.chunking.exact or mode == "grow", manifest.chunking.reason


@quick
@given(seed=seeds, target=st.sampled_from(["onnxruntime", "portable", "cuda"]))
def test_sliding_masks_keep_only_their_window(seed, target):
    rng = random.Random(seed)
    manifest, tally = check(generate(rng, "grow", row_wise=True, sliding=True), rng, target)
    assert manifest is not None, tally
    assert all(entry.grows.window == 2 for entry in manifest.cache if entry.grows)
    assert all(size is not None for size in manifest.report["cache_bytes"].values())


@quick
@given(seed=seeds)
def test_rows_that_meet_only_through_sums_are_chunked(seed):
    rng = random.Random(seed)
    manifest, tally = check(generate(rng, "query", row_wise=True, pooled=True), rng)
    assert manifest is not None, tally
    assert manifest.chunking.exact or manifest.passes, manifest.chunking.reason


@quick
@given(seed=seeds, target=st.sampled_from(["onnxruntime", "portable", "cuda"]))
def test_a_stream_equals_its_original_in_steps_of_any_size(seed, target):
    rng = random.Random(seed)
    _, tally = streams.check(streams.generate(rng), rng, target)
    assert not tally["streams refused as not supported"]
