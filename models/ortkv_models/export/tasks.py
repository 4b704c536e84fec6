"""Inputs, dynamic axes and roles for a transformers model, chosen by what kind of model it is."""

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ortkv_models.export.images import Images, find_images, placing
from ortkv_models.export.left_out import USE_A_FACTORY, note_arguments
from ortkv_models.export.recipe import Recipe, Shapes
from ortkv_models.result import ExportError, Feeds, Roles

# Each named axis's length in the example, and then in the checks. No two examples are equal.
_LENGTHS = {
    "batch": (2, 1, 3),
    "length": (7, 1, 150),
    "source_length": (11, 1, 141),
    "frames": (52, 37, 90),
    "samples": (4000, 3001, 9000),
    "prompts": (3, 1, 4),
    "points": (2, 1, 5),
}
_TOKEN_AXES = ("length", "source_length")


@dataclass(frozen=True)
class _Input:
    shape: tuple[int | str, ...]
    draw: Callable[[tuple[int, ...], np.random.Generator], np.ndarray]


class _WithoutCache(nn.Module):
    """Calls a model with no cache, and returns the chosen outputs, or else all that are tensors."""

    def __init__(self, model: Any, outputs: list[str] | None, images: Images | None) -> None:
        super().__init__()
        self.model, self.outputs, self.images = model, outputs, images
        self.options = (
            {"use_cache": False} if model.can_generate() or _accepts(model, "use_cache") else {}
        )

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        is_traced = torch.compiler.is_exporting() or torch.jit.is_tracing()
        with placing(self.images) if self.images and is_traced else contextlib.nullcontext():
            result = self.model(**inputs, **self.options)
        names = self.outputs or [name for name in result if isinstance(result[name], Tensor)]
        return {name: result[name] for name in names}


def pretrained_recipe(model: Any) -> Recipe:
    """A recipe for a float32 `transformers.PreTrainedModel`."""
    config = model.config
    outputs: list[str] | None = ["logits"]
    images = None
    if _accepts(model, "input_points"):
        inputs = _prompt_inputs(config)
        roles, outputs = Roles(query=["input_points", "input_labels"]), ["iou_scores", "pred_masks"]
    elif model.can_generate() and config.is_encoder_decoder:
        inputs = _main_inputs(model, "source_length")
        inputs["decoder_input_ids"] = _tokens(config.get_text_config(decoder=True), "length")
        roles = Roles(grow={"decoder_input_ids": 1})
    elif model.can_generate():
        inputs = _main_inputs(model, "length")
        if (images := _images_in_prompt(model)) and images.marks_text is not None:
            inputs["token_type_ids"] = inputs["input_ids"]  # `placed` gives their values
        roles = Roles(grow=dict.fromkeys(inputs, 1))
        if images:
            front = ("batch", "images") if images.by_entry else ("images",)
            inputs["pixel_values"] = _Input((*front, *images.shape), _noise)
    else:
        inputs, roles, outputs = _main_inputs(model, "length"), Roles(), None
    notes = note_arguments(model, inputs)

    def draw(shapes: Shapes, rng: np.random.Generator) -> Feeds:
        feeds = {name: spec.draw(shapes[name], rng) for name, spec in inputs.items()}
        return images.placed(feeds) if images else feeds

    axes = {
        name: {axis: dim for axis, dim in enumerate(spec.shape) if isinstance(dim, str)}
        for name, spec in inputs.items()
    }
    positions = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None) or 0
    positions = getattr(config, "max_target_positions", positions)
    limit = positions - 2 if positions > 2 else np.inf  # some models start at position 2
    lengths = _LENGTHS | (images.lengths if images else {})
    example, *checks = (
        {dim: int(min(n[i], limit)) if dim in _TOKEN_AXES else n[i] for dim, n in lengths.items()}
        for i in range(3)
    )
    shapes = {
        name: tuple(example[dim] if isinstance(dim, str) else dim for dim in spec.shape)
        for name, spec in inputs.items()
    }
    feeds = draw(shapes, np.random.default_rng(1))
    tensors = {name: torch.from_numpy(array) for name, array in feeds.items()}
    module = _WithoutCache(model, outputs, images).eval()
    name = type(model).__name__
    return Recipe(module, tensors, axes, roles, lengths=checks, draw=draw, name=name, notes=notes)


def with_position_ids(recipe: Recipe) -> Recipe:
    """A pretrained recipe that also takes each token's position, which then grows with it."""
    model: Any = recipe.module.model
    takes_them = _accepts(model, "position_ids") and not model.config.is_encoder_decoder
    if not takes_them or "input_ids" not in recipe.inputs:
        raise ExportError(f"{recipe} takes no 'position_ids' for its tokens. Leave them out.")
    assert recipe.axes and recipe.draw
    draw_others = recipe.draw

    def positions(feeds: Feeds) -> np.ndarray:
        """Counted past padding, as `generate` does."""
        shown = feeds.get("attention_mask", np.ones_like(feeds["input_ids"]))
        return np.maximum(shown.cumsum(1) - 1, 0)

    def draw(shapes: Shapes, rng: np.random.Generator) -> Feeds:
        feeds = draw_others(shapes, rng)
        return feeds | {"position_ids": positions(feeds)}

    example = positions({name: tensor.numpy() for name, tensor in recipe.inputs.items()})
    grow = recipe.roles.grow and recipe.roles.grow | {"position_ids": 1}
    return replace(
        recipe,
        inputs=recipe.inputs | {"position_ids": torch.from_numpy(example)},
        axes=recipe.axes | {"position_ids": recipe.axes["input_ids"]},
        roles=replace(recipe.roles, grow=grow),
        draw=draw,
    )


def _main_inputs(model: Any, length: str) -> dict[str, _Input]:
    name, config = model.main_input_name, model.config
    encoder = getattr(config, "encoder", None) or config
    if name == "input_ids":
        inputs = {name: _tokens(encoder.get_text_config(), length)}
        if _accepts(model, "attention_mask"):
            inputs["attention_mask"] = _Input(("batch", length), _padding_mask)
        return inputs
    if name == "input_features" and hasattr(encoder, "input_feat_per_channel"):
        features = encoder.input_feat_per_channel * encoder.input_channels
        return {name: _Input(("batch", "frames", features), _noise)}
    if name == "input_features" and hasattr(encoder, "max_source_positions"):
        # Log-mel frames of a fixed duration, which the encoder's convolutions halve.
        shape = ("batch", encoder.num_mel_bins, 2 * encoder.max_source_positions)
        return {name: _Input(shape, _noise)}
    if name in ("input_values", "inputs"):
        return {name: _Input(("batch", "samples"), _noise)}
    if name == "pixel_values" and hasattr(encoder, "image_size"):
        return {name: _Input(("batch", *_image_shape(encoder)), _noise)}
    raise ExportError(
        f"Cannot make an example of the input '{name}' of {type(model).__name__}. {USE_A_FACTORY}"
    )


def _images_in_prompt(model: Any) -> Images | None:
    """None for a model that takes no images, or has no token that stands for their features."""
    config = model.config
    if not _accepts(model, "pixel_values") or getattr(config, "image_token_id", None) is None:
        return None
    vision = getattr(config, "vision_config", None)
    if not hasattr(vision, "image_size"):
        raise ExportError(
            f"{type(model).__name__} takes images of no fixed size, so no example can be made. "
            f"{USE_A_FACTORY}"
        )
    return find_images(model, _image_shape(vision))


def _prompt_inputs(config: Any) -> dict[str, _Input]:
    image = _image_shape(config.prompt_encoder_config)
    return {
        "pixel_values": _Input((1, *image), _noise),
        "input_points": _Input(
            (1, "prompts", "points", 2),
            lambda shape, rng: image[-1] * rng.random(shape, dtype=np.float32),
        ),
        "input_labels": _Input(
            (1, "prompts", "points"), lambda shape, rng: rng.integers(-1, 2, shape)
        ),
    }


def _image_shape(config: Any) -> tuple[int, ...]:
    height, width = np.broadcast_to(config.image_size, 2).tolist()
    return getattr(config, "num_channels", 3), height, width


def _tokens(config: Any, length: str) -> _Input:
    return _Input(("batch", length), lambda shape, rng: rng.integers(config.vocab_size, size=shape))


def _padding_mask(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """The first sequence is whole, the second padded on the right and the third on the left."""
    mask = np.ones(shape, dtype=np.int64)
    padding = int(rng.integers(shape[1] // 4, shape[1] // 2 + 1))
    mask[1:2, shape[1] - padding :] = 0
    mask[2:3, :padding] = 0
    return mask


def _noise(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return 0.5 * rng.standard_normal(shape, dtype=np.float32)


def _accepts(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters
