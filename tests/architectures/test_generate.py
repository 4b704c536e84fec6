"""transformers' `generate` gives the same tokens on a bundle as on the PyTorch model."""

import copy
from functools import cache

import hub_families
import numpy as np
import pytest
import torch
import transformers
import vision_languages

import ortkv
import ortkv.hf
from ortkv._runtime.plan import Plan
from ortkv_models.export import export
from ortkv_models.export.tasks import pretrained_recipe, with_position_ids

pytestmark = pytest.mark.slow

PROMPTS = torch.from_numpy(np.random.default_rng(0).integers(3, 50, (2, 9)))
PADDED = {"input_ids": PROMPTS, "attention_mask": torch.tensor([[1] * 9, [0] * 4 + [1] * 5])}
REPEATS = {"input_ids": PROMPTS[:1, :4].repeat(1, 4)}
WAYS = {
    "greedy": {},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "samples": {"do_sample": True, "top_k": 5, "num_return_sequences": 3},
    "processors": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    "no cache": {"use_cache": False, "num_beams": 2},
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    @cache
    def make(name, positions=False):
        folder = tmp_path_factory.mktemp(name)
        if name in vision_languages.FAMILIES:
            (theirs := vision_languages.build(name)).save_pretrained(folder)
            return ortkv.hf.load(ortkv.optimize(f"hf:{folder}", check=False), folder), theirs
        recipe = pretrained_recipe(theirs := hub_families.build(name))
        recipe = with_position_ids(recipe) if positions else recipe
        made = export(
            recipe, folder / "model.onnx", exporter="dynamo" if name == "phi3" else "torchscript"
        )
        bundle = ortkv.optimize(made.path, grow=made.roles.grow, check=False)
        return ortkv.hf.load(ortkv.Session(bundle, threads=1), theirs), theirs

    return make


@pytest.fixture
def steps(monkeypatch):
    """The batch and the rows of each step."""
    shapes, step = [], Plan.step

    def counting(self, cache, feeds, *arguments, **named):
        shapes.append(next(iter(feeds.values())).shape)
        return step(self, cache, feeds, *arguments, **named)

    monkeypatch.setattr(Plan, "step", counting)
    return shapes


def generated(model, inputs, tokens=12, **settings):
    torch.manual_seed(1)
    return model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, **settings)


def assert_same(pair, inputs, **settings):
    ours, theirs = (generated(model, inputs, **settings) for model in pair)
    assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["gpt2", "mistral", "lfm2", "t5"])
def test_a_padded_batch(pair, name, way):
    assert_same(pair(name, name == "gpt2"), PADDED, **WAYS[way])


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_a_prompt_is_computed_once_for_all_beams(pair, name, steps):
    generated(pair(name, name == "gpt2")[0], PADDED, num_beams=4)
    assert steps == [(2, 9 if name == "gpt2" else 1)] + [(8, 1)] * 11


def test_absolute_positions_need_position_ids_only_for_padding(pair):
    assert_same(pair("gpt2"), {"input_ids": PROMPTS}, num_beams=2)
    with pytest.raises(ortkv.Error, match="--grow position_ids:1"):
        generated(pair("gpt2")[0], PADDED)
    with pytest.raises(ortkv.Error, match="Padding follows a token"):
        generated(pair("mistral")[0], PADDED | {"attention_mask": PADDED["attention_mask"].flip(1)})


@pytest.mark.parametrize("name", ["gpt2", "mistral", "lfm2", "mpt"])
def test_drafts_are_checked_and_taken_back(pair, name):
    (ours, theirs), (helper, _) = pair(name), pair("mistral" if name == "gpt2" else "gpt2")
    wanted = generated(theirs, REPEATS, 30).tolist()
    assert generated(ours, REPEATS, 30, prompt_lookup_num_tokens=3).tolist() == wanted
    assert generated(ours, REPEATS, 30, assistant_model=helper).tolist() == wanted
    assert generated(pair("gpt2")[1], REPEATS, 30, assistant_model=ours).tolist() == (
        generated(pair("gpt2")[1], REPEATS, 30).tolist()
    )


def test_an_encoder_decoder_assists_itself(pair):
    (ours, theirs), source = pair("t5"), {"input_ids": PROMPTS[:1]}
    assert generated(ours, source, assistant_model=ours).equal(generated(theirs, source))


def test_scores_streamers_and_a_cache_that_goes_on(pair, steps):
    class Streamer(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            self.append("end")

    (ours, theirs), streamer = pair("gpt2"), Streamer()
    settings = {"return_dict_in_generate": True, "output_logits": True}
    first = generated(ours, REPEATS, streamer=streamer, **settings)
    wanted = generated(theirs, REPEATS, **settings)
    torch.testing.assert_close(first.logits, wanted.logits, atol=1e-4, rtol=0)
    assert streamer == [*wanted.sequences[0].tolist(), "end"]
    for turn in PROMPTS:
        longer = {"input_ids": torch.hstack([first.sequences, turn[None]])}
        steps.clear()
        found = generated(ours, longer, past_key_values=copy.deepcopy(first.past_key_values))
        assert found.equal(generated(theirs, longer)) and steps[0] == (1, 10)


@pytest.mark.long
def test_a_switch_of_frequencies_begins_again(pair):
    ours, theirs = pair("phi3")
    prompt = {"input_ids": PROMPTS[:1].repeat(1, 20)[:, : hub_families.LONG_ROPE_SWITCH - 3]}
    assert generated(ours, prompt, 8).equal(generated(theirs, prompt, 8, use_cache=False))


@pytest.mark.parametrize(
    "name", ["llava", *(pytest.param(n, marks=pytest.mark.long) for n in ("gemma3", "paligemma"))]
)
def test_images_are_anchors(pair, name):
    ids, side = torch.hstack([PROMPTS, PROMPTS[:, :3]]), vision_languages.SIDE
    ids[:, 1:5] = ids[0, 6:10] = vision_languages.IMAGE
    pixels = torch.randn(3, 3, side, side, generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pixel_values": pixels}
    if name != "llava":
        inputs["token_type_ids"] = (ids == vision_languages.IMAGE).long() * (name == "gemma3")
    text = {"suppress_tokens": [vision_languages.IMAGE]}  # random weights would ask for an image
    for beams in (1, 3):
        assert_same(pair(name), inputs, tokens=6, num_beams=beams, **text)


def test_a_lossy_cache(pair):
    ours, theirs = pair("gpt2")
    small = ortkv.hf.load(ours.session, theirs, compress=ortkv.Compression(budget=12))
    result = generated(small, REPEATS, num_beams=2, return_dict_in_generate=True)
    assert result.sequences.shape == (1, 28)
    assert result.past_key_values.decoding._rewinder.cache.state.counts.held <= 12


def test_what_a_bundle_cannot_do_is_refused(pair, tmp_path):
    ours, theirs = pair("gpt2")
    for message, settings in [
        ("logits only", {"output_attentions": True}),
        ("DynamicCache", {"past_key_values": transformers.DynamicCache()}),
        ("its own positions", {"position_ids": torch.arange(1, 17)[None]}),
    ]:
        with pytest.raises(ortkv.Error, match=message):
            generated(ours, REPEATS, **settings)
    with pytest.raises(ortkv.Error, match="needs the output 'logits' and the input 'input_ids'"):
        ortkv.hf.load(pair("t5")[0].session, theirs)
    (other := copy.deepcopy(theirs.config)).vocab_size += 1
    with pytest.raises(ortkv.Error, match="Name the model that the bundle was made from"):
        ortkv.hf.load(ours.session, type(theirs)(other))
    with pytest.raises(ortkv.Error, match="Could not read the configuration"):
        ortkv.hf.load(ours.session, tmp_path)
