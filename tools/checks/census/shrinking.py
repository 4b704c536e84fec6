"""A small random model of any type, made from its default configuration."""

from typing import Any

import torch
import transformers

VOCABULARY = 128
_MOST_WEIGHTS = 20_000_000

# Each size, and what the configurations call it.
_SIZES = [
    (VOCABULARY, "vocab_size"),
    (2, "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers"),
    (64, "hidden_size d_model n_embd emb_dim embedding_size attention_hidden_size lru_width"),
    (96, "intermediate_size intermediate_size_mlp dense_intermediate_size n_inner dff"),
    (96, "ffn_dim encoder_ffn_dim decoder_ffn_dim"),
    (4, "num_attention_heads num_key_value_heads num_heads n_head n_heads"),
    (4, "encoder_attention_heads decoder_attention_heads linear_num_heads"),
    (16, "head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim"),
    (32, "q_lora_rank kv_lora_rank"),
    (12, "sliding_window attention_window_size attention_chunk_size"),
    # Experts
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_k"),
    (1, "n_group num_expert_group topk_group first_k_dense_replace"),
    (32, "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size"),
    (32, "shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    # Scans
    (4, "linear_num_key_heads linear_num_value_heads"),
    (16, "linear_key_head_dim linear_value_head_dim state_size ssm_state_size mamba_d_state"),
    (16, "linear_head_dim chunk_size mamba_chunk_size"),
    (1, "n_groups"),
    # Tokens that must stay within the vocabulary
    (1, "bos_token_id eos_token_id pad_token_id"),
]
_DERIVED_IF_UNSET = {"head_dim", "num_key_value_heads"}
_MAMBA_HEADS = {"mamba_n_heads": 8, "mamba_d_head": 16}
_PER_LAYER_INPUTS = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16}
_SHARED_KEYS = _PER_LAYER_INPUTS | {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_DECODER_ALONE = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 96}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_ZAMBA = {"use_mamba_kernels": False, "attention_hidden_size": 128, "attention_head_dim": 32}
_ZAMBA |= {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
# Sizes that depend on each other or have no default, and layers that two would leave out.
_BY_TYPE: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {
        "expert_swiglu_limit_list": [0, 0],
        "share_expert_swiglu_limit_list": [0, 0],
    },
    "bamba": _MAMBA_HEADS | {"attn_layer_indices": [1]},
    "blenderbot": _DECODER_ALONE,
    "codegen": {"rotary_dim": 8},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    "dots3_note_text": {
        "shared_experts_intermediate_size": 32,
        "per_layer_config": {},
        "head_dim": 32,
    },
    "falcon_h1": _MAMBA_HEADS | {"mamba_d_ssm": 128},
    "gemma3n_text": _SHARED_KEYS | {"intermediate_size": 96, "activation_sparsity_pattern": None},
    "gemma4_text": _SHARED_KEYS,
    "git": {"vision_config": _TOWER | {"num_hidden_layers": 1}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 12},
    "gptj": {"rotary_dim": 8},
    "granitemoehybrid": _MAMBA_HEADS,
    "inkling2_loop_text": {"unpadded_vocab_size": VOCABULARY},
    "inkling2_text": {"unpadded_vocab_size": VOCABULARY},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2, "use_mamba_kernels": False},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1], "index_num_heads": 1}
    | {"mlp_only_layers": [0], "mlp_only_intermediate_size": 96},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "plbart": _DECODER_ALONE,
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 512, "indexer_compress_ratio": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "whisper": _DECODER_ALONE | {"decoder_start_token_id": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}


def small_model(kind: str) -> Any:
    """Its matrices keep the scale of their inputs, so that every layer shows in the logits."""
    config, build = _small_config(kind), transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        if (weights := build(config).num_parameters()) > _MOST_WEIGHTS:
            raise ValueError(f"{weights:,} weights are left after shrinking")
    torch.manual_seed(0)
    model = build(config).float().eval().requires_grad_(False)
    for matrix in (weight for weight in model.parameters() if weight.ndim > 1):
        matrix.normal_(std=max(matrix.shape[1:]) ** -0.5)
    return model


def _small_config(kind: str) -> Any:
    full = transformers.AutoConfig.for_model(kind).get_text_config(decoder=True)
    sizes = {name: size for size, names in _SIZES for name in names.split()}
    changes: dict[str, Any] = {}
    for name, value in full.to_dict().items():
        if name in sizes and (isinstance(value, int) or name in _DERIVED_IF_UNSET):
            changes[name] = sizes[name]
        elif name in ("layer_types", "mlp_layer_types") and value:
            changes[name] = [value[0], next((v for v in value if v != value[0]), value[0])]
        elif name == "is_decoder":
            changes[name] = True
    return type(full)(**changes | _BY_TYPE.get(full.model_type, {}))
