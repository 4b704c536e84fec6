"""Tiny random transformers models: those of `hf_zoo`, and families that only these tests use."""

import torch
import transformers

from models import hf_zoo
from ortkv_models.layers import randomise

_GROUPED = hf_zoo.DECODERS["llama"][1]
_HEADS = _GROUPED | {"head_dim": 12}
_ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "batched_mm"}
LONG_ROPE_SWITCH = 160
_LONG_ROPE = {
    "original_max_position_embeddings": LONG_ROPE_SWITCH,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
    },
}

DECODERS = hf_zoo.DECODERS | {
    "gemma3": ("Gemma3ForCausalLM", _HEADS | _ALTERNATING | {"query_pre_attn_scalar": 12}),
    "qwen3": ("Qwen3ForCausalLM", _HEADS),
    "phi3": ("Phi3ForCausalLM", _GROUPED | _LONG_ROPE),
    "stablelm": ("StableLmForCausalLM", _GROUPED | {"partial_rotary_factor": 0.5}),
    "olmo2": ("Olmo2ForCausalLM", _GROUPED),
    "starcoder2": ("Starcoder2ForCausalLM", _GROUPED | {"sliding_window": 5}),
    "granite": ("GraniteForCausalLM", _GROUPED | {"attention_multiplier": 0.3}),
    "cohere": ("CohereForCausalLM", _GROUPED | {"use_qk_norm": True}),
    "xglm": ("XGLMForCausalLM", hf_zoo.DECODERS["gpt2"][1] | {"ffn_dim": 80}),
    "codegen": ("CodeGenForCausalLM", hf_zoo.DECODERS["gptj"][1]),
    "gpt_bigcode": ("GPTBigCodeForCausalLM", hf_zoo.DECODERS["gpt2"][1]),
    "gpt_oss": ("GptOssForCausalLM", _HEADS | _ALTERNATING | _EXPERTS | {"num_local_experts": 4}),
    "lfm2": ("Lfm2ForCausalLM", _GROUPED | {"layer_types": ["conv", "full_attention"]}),
}
ENCODER_DECODERS = hf_zoo.ENCODER_DECODERS | {
    "marian": ("MarianMTModel", hf_zoo.ENCODER_DECODERS["bart"][1]),
    "pegasus": ("PegasusForConditionalGeneration", hf_zoo.ENCODER_DECODERS["bart"][1]),
    "mt5": ("MT5ForConditionalGeneration", hf_zoo.ENCODER_DECODERS["t5"][1]),
}


def build(name):
    class_name, settings = (DECODERS | ENCODER_DECODERS | hf_zoo.OTHERS)[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings, attn_implementation="eager"))
    randomise(model)
    return model.eval()
