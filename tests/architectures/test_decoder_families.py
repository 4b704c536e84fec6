"""Causal language models of many families, stepped and compared with their cache-less graphs."""

from dataclasses import replace

import hub_families
import numpy as np
import onnx
import pytest
import torch
from compiled_models import Compiled, assert_close, columns, compile_recipe, exports, stepped

import ortkv
from ortkv_models import Roles
from ortkv_models.export import export
from ortkv_models.export.tasks import pretrained_recipe

SIZES = [6, 1, 1, 9, 2, 1, 20]
LENGTH = sum(SIZES)
NAMES = [name for name in hub_families.DECODERS if name != "phi3"]
QUICK = ["gpt2", "llama", "mistral", "bloom", "mpt", "gpt_neo", "gpt_oss", "lfm2"]
BY_DYNAMO = ["mpt", "gpt_oss"]


@pytest.fixture(scope="module", params=exports(NAMES, BY_DYNAMO, ["cohere"], QUICK))
def decoder(request, tmp_path_factory):
    name, exporter = request.param
    model = hub_families.build(name)
    compiled = compile_recipe(pretrained_recipe(model), exporter, tmp_path_factory)
    compiled.model = model
    return compiled


def tokens(batch, length=LENGTH, seed=0):
    ids = np.random.default_rng(seed).integers(3, 97, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def check_padded_steps(decoder):
    feeds = tokens(4)
    mask = feeds["attention_mask"]
    mask[1, :3] = mask[2, :8] = mask[3, -7:] = 0  # One is all padding for its first three steps.
    logits = stepped(decoder.session, decoder.session.prime(), feeds, SIZES)
    assert_close(logits, decoder.original(feeds)["logits"], keep=mask == 1)


def test_steps_of_mixed_sizes(decoder):
    feeds, cache = tokens(1), decoder.session.prime()
    assert_close(stepped(decoder.session, cache, feeds, SIZES), decoder.original(feeds)["logits"])
    assert cache.length == LENGTH


def test_batch_padded_on_either_side(decoder):
    check_padded_steps(decoder)


def test_integers_and_an_int8_cache(decoder):
    feeds = tokens(2, 90)
    feeds["attention_mask"][1, :5] = 0
    decoder.check_lossy_steps({}, feeds, [70, 1, 19], keep=feeds["attention_mask"] == 1)


def test_truncating_and_selecting(decoder):
    session, feeds, cache = decoder.session, tokens(2, 20), decoder.session.prime()
    feeds["attention_mask"][1, :3] = 0
    session.step(cache, columns(feeds, 0, 15))
    cache.select([1, 1, 0])
    feeds = {name: x[[1, 1, 0]] for name, x in feeds.items()}
    if not decoder.manifest.stream:
        cache.truncate(9)
    start = cache.length
    feeds["input_ids"][:, start:] = tokens(3, 20 - start, seed=1)["input_ids"]
    logits = session.step(cache, columns(feeds, start, 20))["logits"]
    assert_close(logits, decoder.original(feeds)["logits"][:, start:])


def test_forks_share_a_prefix_and_give_last_rows(decoder):
    session, prefix = decoder.session, columns(tokens(2), 0, 11)
    trunk = session.prime()
    last = session.step(trunk, prefix, last=True)["logits"]
    assert_close(last, decoder.original(prefix)["logits"][:, -1:])
    branches = {
        seed: (cache, tokens(2, 8, seed)) for seed, cache in [(1, trunk.fork()), (2, trunk)]
    }
    for stop in (4, 8):
        for cache, rest in branches.values():
            last = session.step(cache, columns(rest, stop - 4, stop), last=True)["logits"]
            whole = {name: np.hstack([prefix[name], rest[name][:, :stop]]) for name in prefix}
            assert_close(last, decoder.original(whole)["logits"][:, -1:])


def test_cache_is_keys_values_and_mask(decoder):
    feeds, cache = tokens(2), decoder.session.prime()
    decoder.session.step(cache, feeds)
    with torch.no_grad():
        first = torch.from_numpy(feeds["input_ids"][:, :1])
        layers = decoder.model(first, use_cache=True).past_key_values.layers
    attending = [layer for layer in layers if getattr(layer, "keys", None) is not None]
    ideal = sum(
        (getattr(layer, "sliding_window", LENGTH + 1) - 1)
        * (layer.keys.nbytes + layer.values.nbytes)
        for layer in attending
    )
    before_convolution = getattr(decoder.model.config, "conv_L_cache", 1) - 1
    ideal += (
        (len(layers) - len(attending))
        * 2
        * before_convolution
        * decoder.model.config.hidden_size
        * 4
    )
    # A few numbers a token are allowed for the mask, positions and ALiBi's bias.
    assert cache.nbytes <= ideal + 32 * feeds["input_ids"].size
    assert decoder.work_left < 1.5 / 513
    assert decoder.attentions == len(attending)


def test_steps_go_on_without_the_rows_before_a_window(decoder):
    feeds, cache = tokens(3), decoder.session.prime()
    feeds["attention_mask"][1, :9] = 0
    logits = []
    for stop, size in zip(np.cumsum(SIZES), SIZES, strict=True):
        logits.append(decoder.session.step(cache, columns(feeds, stop - size, stop))["logits"])
        cache.state = cache.state.trimmed()
    expected = decoder.original(feeds)["logits"]
    assert_close(np.concatenate(logits, 1), expected, keep=feeds["attention_mask"] == 1)


def test_split_shares_a_prompt_between_questions(decoder):
    roles = Roles(split=decoder.exported.roles.grow)
    shared, feeds = Compiled(replace(decoder.exported, roles=roles)), tokens(2)
    cache = shared.session.prime(columns(feeds, 0, 25))
    for stop in (26, LENGTH):
        logits = shared.session.query(cache, columns(feeds, 25, stop))["logits"]
        assert_close(logits, decoder.original(columns(feeds, 0, stop))["logits"][:, 25:])
    assert shared.work_left < 0.51  # With as many new rows as shared ones.


@pytest.mark.slow
def test_long_rope_is_right_on_both_sides_of_its_switch(tmp_path_factory):
    recipe = pretrained_recipe(hub_families.build("phi3"))
    phi = compile_recipe(recipe, "dynamo", tmp_path_factory)
    check_padded_steps(phi)
    switch = hub_families.LONG_ROPE_SWITCH
    feeds, cache = tokens(1, switch + 5), phi.session.prime()
    expected = phi.original(feeds)["logits"]
    assert_close(stepped(phi.session, phi.session.prime(), feeds, [switch + 2, 1, 2]), expected)
    phi.session.step(cache, columns(feeds, 0, switch))
    with pytest.raises(ortkv.GuardError):  # Crossing the switch changes every earlier key.
        phi.session.step(cache, columns(feeds, switch, switch + 1))
    assert cache.length == switch
    assert_close(phi.session.run(None, feeds)[0], expected)


@pytest.mark.parametrize("case", exports(["bert"], by_dynamo=[]))
def test_bidirectional_model_is_refused_by_node(case, tmp_path):
    recipe = pretrained_recipe(hub_families.build("bert"))
    path = export(recipe, tmp_path / "model.onnx", exporter=case[1]).path
    with pytest.raises(ortkv.Error, match="not causal") as refusal:
        ortkv.optimize(path, grow=["input_ids:1", "attention_mask:1"], check=False)
    assert any(f"'{node.name}'" in str(refusal.value) for node in onnx.load(path).graph.node)
