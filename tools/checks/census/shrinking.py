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
    (4, "encoder_attention_heads decoder_attention_heads"),
    (16, "head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim"),
    (32, "q_lora_rank kv_lora_rank"),
    (12, "sliding_window attention_window_size attention_chunk_size"),
    # Experts
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_k"),
    (1, "n_group topk_group first_k_dense_replace"),
    (32, "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size"),
    (32, "shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    # Scans
    (4, "linear_num_key_heads linear_num_value_heads"),
    (16, "linear_key_head_dim linear_value_head_dim state_size ssm_state_size mamba_d_state"),
    (16, "chunk_size mamba_chunk_size"),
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
# Sizes that depend on each other or have no default, and layers that two would leave out.
_BY_TYPE: dict[str, dict[str, Any]] = {
    "bamba": _MAMBA_HEADS | {"attn_layer_indices": [1]},
    "codegen": {"rotary_dim": 8},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    "falcon_h1": _MAMBA_HEADS | {"mamba_d_ssm": 128},
    "gemma3n_text": _SHARED_KEYS | {"intermediate_size": 96, "activation_sparsity_pattern": None},
    "gemma4_text": _SHARED_KEYS,
    "granitemoehybrid": _MAMBA_HEADS,
    "inkling2_loop_text": {"unpadded_vocab_size": VOCABULARY},
    "inkling2_text": {"unpadded_vocab_size": VOCABULARY},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "xmod": {"default_language": "en_XX"},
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
