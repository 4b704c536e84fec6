"""transformers' state-space, linear-attention and hybrid models, shrunk, against PyTorch."""

import numpy as np
import onnx
import pytest
import torch

import ortkv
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
def test_the_scan_is_carried(kind, kernel, is_flat, tmp_path):
    model = small_model(kind)
    model.save_pretrained(tmp_path)
    bundle = ortkv.optimize(f"hf:{tmp_path}", check=False)
    query = onnx.load(bundle.folder / "query.onnx", load_external_data=False).graph
    assert kernel in [node.op_type for node in query.node]
    session, ids = ortkv.Session(bundle), np.random.default_rng(0).integers(3, VOCABULARY, (2, 700))
    cache, sizes, parts = session.prime(), [], []
    for piece in np.split(ids, [70, 71, 699], axis=1):
        feeds = {"input_ids": piece, "attention_mask": np.ones_like(piece)}
        parts.append(session.step(cache, {e.name: feeds[e.name] for e in bundle.manifest.inputs}))
        sizes.append(cache.nbytes)
    expected = model(torch.from_numpy(ids), use_cache=False).logits.numpy()
    assert_close(np.concatenate([part["logits"] for part in parts], 1), expected)
    assert (len(set(sizes)) == 1) == is_flat
