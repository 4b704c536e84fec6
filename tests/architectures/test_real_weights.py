"""Pretrained models give the greedy tokens that transformers gives. These tests download them."""

import pytest
from compiled_models import TOLERANCE

from tools.checks.pretrained import compare


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", pytest.param("openai/whisper-tiny", marks=pytest.mark.long)]
)
def test_greedy_tokens_logits_and_cache_size(name, tmp_path):
    found = compare(name, tmp_path)
    assert found.tokens == found.their_tokens
    assert found.error <= TOLERANCE
    assert found.nbytes <= 1.01 * found.their_nbytes
