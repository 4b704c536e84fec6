"""Pretrained models give the greedy tokens that transformers gives. These tests download them."""

import numpy as np
import pytest
import torch
import transformers
from compiled_models import Compiled, assert_close

from ortkv_models import export_source

pytestmark = pytest.mark.slow


def greedy(session, cache, feeds_of, prompt, count):
    """The prompt with `count` more tokens, and the logits that chose them."""
    tokens, rows, new = prompt, [], prompt
    for _ in range(count):
        rows.append(session.step(cache, feeds_of(new), last=True)["logits"])
        new = rows[-1].argmax(-1)
        tokens = np.hstack([tokens, new])
    return tokens, np.hstack(rows)


def their_greedy(model, name, prompt, count, **fixed):
    """Transformers' cached decoding, without the token filters of `generate`."""
    tokens = new = torch.from_numpy(prompt)
    cache = None
    with torch.no_grad():
        for _ in range(count):
            result = model(**{name: new}, **fixed, past_key_values=cache, use_cache=True)
            cache, new = result.past_key_values, result.logits[:, -1:].argmax(-1)
            tokens = torch.hstack([tokens, new])
    return tokens.numpy(), cache


def nbytes(*caches):
    return sum(layer.keys.nbytes + layer.values.nbytes for c in caches for layer in c.layers)


def test_distilgpt2(tmp_path):
    name = "distilbert/distilgpt2"
    gpt = Compiled(export_source(f"hf:{name}", tmp_path / "model.onnx"))
    text = "The lighthouse keeper opened the door, and"
    prompt = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="np").input_ids

    def feeds_of(ids):
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    cache = gpt.session.prime()
    tokens, logits = greedy(gpt.session, cache, feeds_of, prompt, 40)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected, theirs = their_greedy(model, "input_ids", prompt, 40)
    assert tokens.tolist() == expected.tolist()
    assert_close(logits, gpt.original(feeds_of(tokens[:, :-1]))["logits"][:, -40:])
    assert cache.nbytes <= 1.01 * nbytes(theirs)


def test_whisper_tiny(tmp_path):
    name, target = "openai/whisper-tiny", "decoder_input_ids"
    whisper = Compiled(export_source(f"hf:{name}", tmp_path / "model.onnx"))
    seconds = np.arange(5 * 16000) / 16000
    sound = np.sin(2 * np.pi * 220 * seconds * (1 + 0.1 * seconds)) * np.sin(9 * seconds) ** 2
    extract = transformers.WhisperFeatureExtractor()
    mel = extract(sound, sampling_rate=16000, return_tensors="np").input_features
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)
    prompt = np.array([[model.config.decoder_start_token_id]])

    cache = whisper.session.prime({"input_features": mel})
    tokens, logits = greedy(whisper.session, cache, lambda ids: {target: ids}, prompt, 24)
    with torch.no_grad():
        encoded = model.get_encoder()(torch.from_numpy(mel))
    expected, theirs = their_greedy(model, target, prompt, 24, encoder_outputs=encoded)
    assert tokens.tolist() == expected.tolist()
    assert_close(
        logits, whisper.original({"input_features": mel, target: tokens[:, :-1]})["logits"]
    )
    assert cache.nbytes <= 1.01 * nbytes(theirs.self_attention_cache, theirs.cross_attention_cache)
