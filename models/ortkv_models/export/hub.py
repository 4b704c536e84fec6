"""Load a transformers model from the Hugging Face hub or a folder, with the head that it needs."""

from pathlib import Path
from typing import Any

import torch
import transformers

from ortkv_models.export.left_out import require_media
from ortkv_models.export.recipe import Recipe
from ortkv_models.export.tasks import pretrained_recipe
from ortkv_models.result import ExportError, brief

_GENERATORS = {
    "AutoModelForSeq2SeqLM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    "AutoModelForSpeechSeq2Seq": transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
    "AutoModelForCausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
}


def load_pretrained(name: str, trust_remote_code: bool) -> Recipe:
    location = str(Path(name).expanduser()) if name.startswith("~") else name
    stored: dict[str, Any] = {}
    try:
        stored, _ = transformers.PretrainedConfig.get_config_dict(location)
        config = transformers.AutoConfig.from_pretrained(
            location, trust_remote_code=trust_remote_code
        )
        model, report = model_class(config, trust_remote_code).from_pretrained(
            location,
            dtype=torch.float32,
            attn_implementation="eager",  # plain MatMul and Softmax, with the mask always applied
            experts_implementation="eager",  # for the check: it copies no weights
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    except Exception as error:
        is_known = stored.get("model_type") in transformers.CONFIG_MAPPING
        if stored.get("auto_map") and not is_known and not trust_remote_code:
            raise ExportError(
                f"hf:{name} needs to run code from its repository. If you have read that code "
                "and trust it, pass --trust-remote-code (trust_remote_code=True in Python)."
            ) from error
        raise ExportError(
            f"Could not load hf:{name} ({brief(error)}). "
            "Expected ORG/NAME on the hub, or a folder written by save_pretrained."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise ExportError(
            f"hf:{name} lacks {len(missing)} weights of {type(model).__name__}, such as "
            f"'{missing[0]}', which would be random. Export a checkpoint that has them."
        )
    recipe = pretrained_recipe(model)
    if report["unexpected_keys"]:  # The class may be the text half of the checkpoint.
        parts = (part for part in config.sub_configs if stored.get(part))
        require_media(model, parts, recipe.inputs)
    return recipe


def model_class(config: Any, trust_remote_code: bool) -> Any:
    remote = getattr(config, "auto_map", None) or {}
    if trust_remote_code and (auto := next((a for a in _GENERATORS if a in remote), None)):
        return getattr(transformers, auto)
    if type(config) in transformers.MODEL_FOR_MASK_GENERATION_MAPPING:
        return transformers.AutoModelForMaskGeneration
    saved = getattr(transformers, (config.architectures or [""])[0], None)
    headless = saved is transformers.MODEL_MAPPING.get(type(config), None)
    if saved is not None and not (headless and config.is_encoder_decoder):
        return saved
    fitting = (auto for auto, mapping in _GENERATORS.items() if type(config) in mapping)
    return getattr(transformers, next(fitting, "AutoModel"))
