"""Tiny random vision-language models, each of whose images is 4 tokens."""

import torch
import transformers

from ortkv_models.layers import randomise

IMAGE, TOKENS, SIDE = 60, 4, 16
_SIZE = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
_TEXT = _SIZE | {"num_hidden_layers": 2, "num_key_value_heads": 1, "vocab_size": 64, "head_dim": 8}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_VISION = _SIZE | {"num_hidden_layers": 1, "image_size": SIDE, "patch_size": 8}
_LLAMA = {"text_config": _TEXT | {"model_type": "llama"}}
_CLIP = {"vision_config": _VISION | {"model_type": "clip_vision_model"}}
_SIGLIP = {"vision_config": _VISION | {"model_type": "siglip_vision_model"}}
_FINER = {"vision_config": _VISION | {"patch_size": 4}}
_SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llava": _LLAMA | _CLIP | {"vision_feature_layer": -1},
    "vipllava": _LLAMA | _CLIP | {"vision_feature_layers": [-1, 0]},
    "internvl": _LLAMA | _FINER,
    "aya_vision": {"text_config": _TEXT | _SLIDING | {"model_type": "cohere2"}}
    | {"vision_config": _SIGLIP["vision_config"] | {"patch_size": 4}}
    | {"alignment_intermediate_size": 24},
    "idefics3": _LLAMA | _FINER | {"pad_token_id": 0},
    "smolvlm": _LLAMA | _FINER | {"pad_token_id": 0},
    "gemma3": {"text_config": _TEXT | _SLIDING, "vision_config": _VISION}
    | {"mm_tokens_per_image": TOKENS},
    "paligemma": _SIGLIP
    | {"text_config": _TEXT | {"model_type": "gemma"}, "projection_dim": 16, "hidden_size": 16},
}


def build(family):
    settings = {k: dict(v) if isinstance(v, dict) else v for k, v in FAMILIES[family].items()}
    config = transformers.AutoConfig.for_model(family, **settings)
    config.image_token_id = IMAGE
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomise(model, 0)
    return model.eval().requires_grad_(False)
