"""Finds a model's inputs that its graph would not have, so that none goes missing in silence."""

import inspect
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import _pytree as pytree

from ortkv_models.export.recipe import path_name
from ortkv_models.result import ExportError

# By transformers' names for arguments and for parts of a configuration.
_MEDIA = {
    "images": re.compile(r"pixel_values|image|video|vis(ion|ual)|flattened_patches"),
    "audio": re.compile(r"input_(features|values)$|inputs$|audio|speech"),
    "text": re.compile(r"input_ids$"),
}
# Targets for training, caches, options, and other forms of an input that the graph has.
_NOT_DATA = re.compile(
    r"(.*_)?(labels?|inputs_embeds|position_ids|head_mask|cache|cache_.*)|(start|end)_positions"
    r"|past_key_values|logits_to_keep|(output|return)_.*|image_embeddings"
    r"|(mm_)?encoder_(outputs|hidden_states|attention_mask)"
)
USE_A_FACTORY = (
    "Write a function that returns the model and example inputs, and export file.py:function."
)


def require_media(model: Any, parts: Iterable[str], exported: Collection[str]) -> None:
    """Raise if one of `parts` serves a medium, such as images, that no exported input holds."""
    for part in parts:
        for medium, pattern in _MEDIA.items():
            if pattern.match(part) and not any(map(pattern.match, exported)):
                raise ExportError(
                    f"{type(model).__name__} also takes {medium} ('{part}'), which this export "
                    f"would leave out. {USE_A_FACTORY}"
                )


def note_arguments(model: Any, exported: Collection[str]) -> list[str]:
    """A note on the tensors that keep their defaults. Raises if one of them is a whole medium."""
    config = model.config
    if getattr(config, "add_cross_attention", False) and not config.is_encoder_decoder:
        raise ExportError(
            f"{type(model).__name__} attends to an encoder's output ('encoder_hidden_states'), "
            f"which this export would leave out. {USE_A_FACTORY}"
        )
    names = [
        name
        for name, parameter in inspect.signature(model.forward).parameters.items()
        if name not in exported and _may_be_tensor(parameter) and not _NOT_DATA.fullmatch(name)
        if name != "token_type_ids" or getattr(config, "type_vocab_size", 0) > 1
    ]
    require_media(model, names, exported)
    if not names:
        return []
    return [
        f"The graph has no input for {', '.join(names)}, and computes as the model does without. "
        "To pass any, export a factory."
    ]


def require_tensors(inputs: Mapping[str, Any]) -> None:
    """Raise if an example holds data that tracing would freeze into the graph."""
    for path, leaf in pytree.tree_flatten_with_path(inputs)[0]:
        if not isinstance(leaf, Tensor) and _holds_data(leaf):
            raise ExportError(
                f"The example input '{path_name(path)}' is a {type(leaf).__name__}, so its data "
                "would become a constant. Give torch tensors, alone or in tuples, lists and dicts."
            )


def _may_be_tensor(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is parameter.empty:
        return parameter.default is None
    return "Tensor" in str(parameter.annotation) and parameter.kind != parameter.VAR_KEYWORD


def _holds_data(value: Any, depth: int = 4) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return True
    if depth == 0 or callable(value) or inspect.ismodule(value):
        return False
    if isinstance(value, Mapping | list | tuple):
        members = value.values() if isinstance(value, Mapping) else value
    elif is_dataclass(value):
        members = [getattr(value, field.name, None) for field in fields(value)]
    else:
        members = getattr(value, "__dict__", {}).values()
    return any(_holds_data(member, depth - 1) for member in members)
