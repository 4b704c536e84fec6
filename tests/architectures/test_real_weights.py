"""Pretrained models give the greedy tokens that transformers gives. These tests download them."""

import runpy
from pathlib import Path

import pytest
from compiled_models import TOLERANCE

TOOL = Path(__file__).parents[2] / "tools" / "check_pretrained.py"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai/whisper-tiny"])
def test_greedy_tokens_logits_and_cache_size(name, tmp_path):
    found = runpy.run_path(str(TOOL))["compare"](name, tmp_path)
    assert found.tokens == found.their_tokens
    assert found.error <= TOLERANCE
    assert found.nbytes <= 1.01 * found.their_nbytes
