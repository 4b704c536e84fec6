"""The encoder and the cross-attention keys go to `prime`, and self-attention grows."""

import hub_families
import numpy as np
import pytest
import torch
from compiled_models import assert_close, compile_recipe, exports, stepped

from ortkv_models.export.tasks import pretrained_recipe

SIZES = [1, 4, 1, 1, 30, 2]
NAMES = list(hub_families.ENCODER_DECODERS)


@pytest.fixture(scope="module", params=exports(NAMES, ["t5"], ["whisper"], ["t5", "bart"]))
def translator(request, tmp_path_factory):
    name, exporter = request.param
    model = hub_families.build(name)
    compiled = compile_recipe(pretrained_recipe(model), exporter, tmp_path_factory)
    compiled.model = model
    return compiled


def source_and_target(translator, seed=0):
    rng = np.random.default_rng(seed)
    target = {"decoder_input_ids": rng.integers(3, 97, (3, sum(SIZES)))}
    if features := translator.exported.sample.get("input_features", np.empty(0)).shape[1:]:
        return {"input_features": rng.standard_normal((3, *features), np.float32)}, target
    mask = np.ones((3, 23), np.int64)
    mask[1, :5] = mask[2, -9:] = 0
    return {"input_ids": rng.integers(3, 97, mask.shape), "attention_mask": mask}, target


def test_steps_of_mixed_sizes(translator):
    source, target = source_and_target(translator)
    logits = stepped(translator.session, translator.session.prime(source), target, SIZES)
    assert_close(logits, translator.original(source | target)["logits"])


def test_integers_and_an_int8_cache(translator):
    translator.check_lossy_steps(*source_and_target(translator), SIZES)


def test_one_source_serves_many_targets(translator):
    source, _ = source_and_target(translator)
    primed = translator.session.prime(source)
    for seed in (1, 2):
        _, target = source_and_target(translator, seed)
        last = translator.session.step(primed.fork(), target, last=True)["logits"]
        assert_close(last, translator.original(source | target)["logits"][:, -1:])


def test_truncating_and_selecting(translator):
    source, target = source_and_target(translator)
    cache, ids = translator.session.prime(source), target["decoder_input_ids"]
    translator.session.step(cache, target)
    cache.select([2, 1])
    cache.truncate(9)
    edited = np.hstack([ids[[2, 1], :9], ids[:2, :4]])
    logits = translator.session.step(cache, {"decoder_input_ids": edited[:, 9:]})["logits"]
    feeds = {name: x[[2, 1]] for name, x in source.items()} | {"decoder_input_ids": edited}
    assert_close(logits, translator.original(feeds)["logits"][:, 9:])


def test_cache_is_keys_values_and_mask(translator):
    source, target = source_and_target(translator)
    cache = translator.session.prime(source)
    translator.session.step(cache, target)
    with torch.no_grad():
        tensors = {name: torch.from_numpy(x) for name, x in (source | target).items()}
        theirs = translator.model(**tensors, use_cache=True).past_key_values
    layers = theirs.self_attention_cache.layers + theirs.cross_attention_cache.layers
    assert cache.nbytes <= 1.01 * sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
    assert translator.work_left < 1.5 / 513
    assert translator.attentions == len(layers)
