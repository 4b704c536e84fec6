"""Indexers with a budget so small that they drop keys, which no export's own check reaches."""

import numpy as np
import pytest

import ortkv

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMALL = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
SETTINGS = {
    "deepseek_v32": LATENT | {"v_head_dim": 8, "index_head_dim": 16, "index_topk": 5},
    "qwen4_text": {"head_dim": 16, "layer_types": ["indexed_attention"], "hc_lowrank": 8}
    | {"indexer_head_dim": 16, "indexer_n_heads": 32, "indexer_budget": 8},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SETTINGS)
def test_steps_choose_the_keys_that_pytorch_chooses(kind, tmp_path):
    config = transformers.AutoConfig.for_model(kind, **SMALL, **SETTINGS[kind])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for matrix in (weight for weight in model.parameters() if weight.ndim > 1):
        matrix.normal_(std=max(matrix.shape) ** -0.5)
    model.save_pretrained(tmp_path)
    bundle = ortkv.optimize(f"hf:{tmp_path}")
    assert not [note for note in bundle.manifest.report["notes"] if "again" in note]

    tokens, mask = np.random.default_rng(0).integers(50, size=(2, 40)), np.ones((2, 40), "i8")
    mask[1, [0, 1, 2, 9, 17, 18, 30]] = 0
    expected = model(torch.tensor(tokens), torch.tensor(mask), use_cache=False).logits.numpy()
    session = ortkv.Session(bundle, threads=1)
    cache = session.prime()
    for rows in np.split(np.arange(40), [6, 7, 8, 25, 26, 27]):
        feeds = {"input_ids": tokens[:, rows], "attention_mask": mask[:, rows]}
        logits, present = session.step(cache, feeds)["logits"], mask[:, rows] == 1
        np.testing.assert_allclose(logits[present], expected[:, rows][present], atol=1e-4)
