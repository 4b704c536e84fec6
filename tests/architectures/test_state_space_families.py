"""transformers' state-space, linear-attention and hybrid models, shrunk, against PyTorch."""

import numpy as np
import onnx
import pytest
import torch

import ortkv
import ortkv.hf
from tools.checks.census.shrinking import VOCABULARY, small_model
from tools.graphs.oracle import assert_close


def family(kind, kernel, is_flat, mark=pytest.mark.slow):
    return pytest.param(kind, kernel, is_flat, marks=mark, id=kind)


@pytest.mark.parametrize(
    ("kind", "kernel", "is_flat"),
    [
        family("mamba", "Scan", True),
        family("mamba2", "LinearAttention", True),
        family("qwen3_5_text", "LinearAttention", False),
        family("recurrent_gemma", "Scan", True),
        family("rwkv", "Scan", True, pytest.mark.long),
        family("olmo_hybrid", "LinearAttention", False, pytest.mark.long),
    ],
)
def test_the_scan_is_carried_and_edited_and_generates(kind, kernel, is_flat, tmp_path):
    model = small_model(kind)
    model.save_pretrained(tmp_path)
    bundle = ortkv.optimize(f"hf:{tmp_path}", check=False)
    query = onnx.load(bundle.folder / "query.onnx", load_external_data=False).graph
    assert kernel in [node.op_type for node in query.node]
    session, ids = ortkv.Session(bundle), np.random.default_rng(0).integers(3, VOCABULARY, (2, 700))
    cache, names = session.prime(), [entry.name for entry in bundle.manifest.inputs]

    def step(piece):
        feeds = {"input_ids": piece, "attention_mask": np.ones_like(piece)}
        return session.step(cache, {name: feeds[name] for name in names})["logits"], cache.nbytes

    parts, sizes = zip(*map(step, np.split(ids, [70, 71, 685, 699], axis=1)), strict=True)
    expected = model(torch.from_numpy(ids), use_cache=False).logits.numpy()
    assert_close(np.concatenate(parts, 1), expected)
    assert (len(set(sizes)) == 1) == is_flat

    cache.select([1, 1, 0])
    cache.truncate(690)
    assert_close(step(ids[[1, 1, 0], 690:])[0], expected[[1, 1, 0], 690:])

    prompt, ours = torch.from_numpy(np.tile(ids[:1, :4], 3)), ortkv.hf.load(session, tmp_path)
    settings = {"max_new_tokens": 8, "min_new_tokens": 8}
    for way in ({"num_beams": 3}, {}):
        wanted = model.generate(prompt, use_cache=False, **settings, **way)
        assert ours.generate(prompt, **settings, **way).equal(wanted)
    assert ours.generate(prompt, prompt_lookup_num_tokens=3, **settings).equal(wanted)
