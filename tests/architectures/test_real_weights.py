"""Pretrained models give the tokens that transformers gives. These tests download them."""

import pytest
import torch
import transformers
from compiled_models import TOLERANCE

import ortkv
import ortkv.hf
from tools.checks.pretrained import compare, compiled, task

GPT2, WHISPER = "distilbert/distilgpt2", "openai/whisper-tiny"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: tmp_path_factory.mktemp("pretrained") for name in (GPT2, WHISPER)}


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, pytest.param(WHISPER, marks=pytest.mark.long)])
def test_greedy_tokens_logits_and_cache_size(name, folders):
    found = compare(name, folders[name])
    assert found.tokens == found.their_tokens
    assert found.error <= TOLERANCE
    assert found.nbytes <= 1.01 * found.their_nbytes


@pytest.mark.slow
def test_beam_search_on_text_and_from_the_command_line(folders, cli):
    theirs, _, prompt = task(GPT2)
    ours = ortkv.hf.load(compiled(GPT2, folders[GPT2]), GPT2)
    settings = {"num_beams": 4, "max_new_tokens": 20}
    wanted = theirs.generate(torch.from_numpy(prompt), **settings)
    assert ours.generate(torch.from_numpy(prompt), **settings).equal(wanted)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    options = "--pretrained", GPT2, "--beams", 4, "--tokens", 20, "--threads", 1
    said = cli("generate", folders[GPT2] / "bundle", tokenizer.decode(prompt[0]), *options).out
    assert said == tokenizer.decode(wanted[0, prompt.shape[1] :], skip_special_tokens=True) + "\n"


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"language": "en"}, {"return_timestamps": True}])
def test_beam_search_on_speech(folders, settings):
    theirs, source, _ = task(WHISPER)
    ours = ortkv.hf.load(compiled(WHISPER, folders[WHISPER]), WHISPER)
    features = torch.from_numpy(source["input_features"])
    settings = settings | {"num_beams": 3, "max_new_tokens": 16, "min_new_tokens": 12}
    wanted = theirs.generate(features, **settings)
    assert wanted.shape[1] >= 12 and ours.generate(features, **settings).equal(wanted)
