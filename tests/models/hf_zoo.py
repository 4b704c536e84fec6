"""Tiny random transformers models of many architectures, built with no download."""

import json
from dataclasses import asdict

import numpy as np
import torch
import transformers

from ortkv_models.export import export
from ortkv_models.export.tasks import pretrained_recipe
from ortkv_models.layers import randomise

VOCABULARY, POSITIONS = 97, 192
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SIZE = _TOKENS | {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_LEARNED = _SIZE | {"max_position_embeddings": POSITIONS}
_DENSE = _LEARNED | {"intermediate_size": 80}
_GROUPED = _DENSE | {"num_key_value_heads": 2}
_SEQ2SEQ = _TOKENS | {"d_model": 48, "decoder_start_token_id": 1}
for _side in ("encoder", "decoder"):
    _SEQ2SEQ |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 80}

# name: (class in transformers, its configuration)
DECODERS = {
    "gpt2": ("GPT2LMHeadModel", _LEARNED),
    "llama": ("LlamaForCausalLM", _GROUPED),
    "mistral": ("MistralForCausalLM", _GROUPED | {"sliding_window": 5}),
    "qwen2": ("Qwen2ForCausalLM", _GROUPED),
    "phi": ("PhiForCausalLM", _DENSE | {"partial_rotary_factor": 0.5}),
    "gpt_neox": ("GPTNeoXForCausalLM", _DENSE | {"rotary_pct": 0.5}),
    "bloom": ("BloomForCausalLM", _SIZE),
    "mpt": ("MptForCausalLM", _SIZE | {"max_seq_len": POSITIONS}),
    "opt": ("OPTForCausalLM", _LEARNED | {"ffn_dim": 80, "word_embed_proj_dim": 48}),
    "gemma2": (
        "Gemma2ForCausalLM",
        _GROUPED | {"head_dim": 12, "query_pre_attn_scalar": 12, "sliding_window": 5},
    ),
    "mixtral": (
        "MixtralForCausalLM",
        _GROUPED | {"num_local_experts": 4, "experts_implementation": "batched_mm"},
    ),
    "gpt_neo": (
        "GPTNeoForCausalLM",
        _LEARNED | {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    ),
    "falcon": ("FalconForCausalLM", _LEARNED),
    "gptj": ("GPTJForCausalLM", _LEARNED | {"rotary_dim": 8}),
}
ENCODER_DECODERS = {
    "t5": (
        "T5ForConditionalGeneration",
        _TOKENS
        | {"d_model": 48, "d_kv": 12, "d_ff": 80, "num_layers": 2, "num_heads": 4}
        | {"decoder_start_token_id": 0},
    ),
    "bart": ("BartForConditionalGeneration", _SEQ2SEQ | {"max_position_embeddings": POSITIONS}),
    "whisper": (
        "WhisperForConditionalGeneration",
        _SEQ2SEQ
        | {"num_mel_bins": 10, "max_source_positions": 30, "max_target_positions": POSITIONS}
        | {"begin_suppress_tokens": None},
    ),
}
_IMAGE = {"image_size": 48, "patch_size": 8}
OTHERS = {
    "bert": ("BertForMaskedLM", _DENSE),
    "sam": (
        "SamModel",
        {
            "vision_config": _IMAGE
            | {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_dim": 40}
            | {"output_channels": 32, "num_pos_feats": 16}
            | {"window_size": 4, "global_attn_indexes": [1]},
            "prompt_encoder_config": _IMAGE | {"hidden_size": 32},
            "mask_decoder_config": {"hidden_size": 32, "num_attention_heads": 2, "mlp_dim": 40}
            | {"iou_head_hidden_dim": 32},
        },
    ),
}
ARCHITECTURES = DECODERS | ENCODER_DECODERS | OTHERS


def build(name, attention="eager", seed=0, **overrides):
    """A model in eval mode, with weights of scale `fan_in ** -0.5` and non-zero biases."""
    class_name, settings = ARCHITECTURES[name]
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**settings | overrides, attn_implementation=attention)
    torch.manual_seed(seed)
    model = model_class(config)
    randomise(model, seed)
    return model.eval()


def export_to(name, folder, exporter=None, **options):
    """Write `model.onnx`, `inputs.npz` and `roles.json` into `folder`, and return the export."""
    recipe = pretrained_recipe(build(name, **options))
    return save_beside(export(recipe, folder / "model.onnx", exporter=exporter))


def save_beside(exported):
    np.savez(exported.path.with_name("inputs.npz"), **exported.sample)
    exported.path.with_name("roles.json").write_text(json.dumps(asdict(exported.roles)))
    return exported
