"""Vision-language models, whose images' features take the place of some of the prompt's tokens."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode

from ortkv_models.export.left_out import USE_A_FACTORY
from ortkv_models.export.operators import operator_name
from ortkv_models.result import ExportError, Feeds, brief

_TEXT_TOKENS = 9
_ONE_PART = object()  # in place of the sizes by which features are split


@dataclass(frozen=True)
class Images:
    """How a model takes its images. It is found by running the model, and not from its family."""

    token: int
    shape: tuple[int, ...]
    """Of one image."""
    by_entry: bool
    """They come as `[batch, images, ...]`, and not as one list for the whole batch."""
    features: tuple[int, int]
    """An image's tokens, and their width."""
    marks_text: bool | None = None
    """Whether `token_type_ids` are 1 at the text or at the images. None if it takes none."""

    @property
    def lengths(self) -> dict[str, tuple[int, int, int]]:
        """In the example, and then in the checks. Four images go to three entries."""
        tokens = self.features[0]
        length = 2 * tokens + _TEXT_TOKENS  # a cache is tried on halves, which must cut no image
        if self.by_entry:
            return {"images": (1, 1, 2), "length": (length, tokens + 1, 2 * length)}
        return {"images": (2, 1, 4), "length": (length, tokens + 1, length + 4)}

    def placed(self, feeds: Feeds) -> Feeds:
        """With the images' tokens after the first of each sequence, where there is room."""
        ids, pixels = feeds["input_ids"], feeds["pixel_values"]
        shown = feeds.get("attention_mask", np.ones_like(ids))
        count = pixels.size // np.prod(self.shape)
        ids = np.where(ids == self.token, abs(self.token - 1), ids)
        for entry, own in enumerate(np.array_split(range(count), len(ids))):
            ids[entry, np.flatnonzero(shown[entry])[1:][: len(own) * self.features[0]]] = self.token
        if self.marks_text is None:
            return feeds | {"input_ids": ids}
        types = (ids == self.token) != self.marks_text
        return feeds | {"input_ids": ids, "token_type_ids": types.astype(np.int64)}


def find_images(model: Any, shape: tuple[int, ...]) -> Images:
    """Raises if the pixels alone do not give an image's features."""
    failures = []
    for by_entry in (False, True):
        pixels = torch.ones(*[1] * (1 + by_entry), *shape)
        try:
            with torch.no_grad():
                found = model.get_image_features(pixel_values=pixels, return_dict=True)
            rows = torch.cat([x.flatten(0, -2) for x in found.pooler_output])
        except Exception as error:
            failures.append(error)
            continue
        images = Images(model.config.image_token_id, shape, by_entry, (len(rows), rows.shape[1]))
        takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        return _with_types(model, images, pixels) if takes_types else images
    raise ExportError(
        f"{type(model).__name__} needs more than 'pixel_values' to read an image "
        f"({brief(failures[0])}). {USE_A_FACTORY}"
    )


def _with_types(model: Any, images: Images, pixels: Tensor) -> Images:
    """Tokens of one type see each other both ways. Text that is generated must have the other."""
    ids = torch.full((1, images.features[0] + 2), abs(images.token - 1))
    ids[:, :-2] = images.token

    def logits(rows: int) -> Tensor:
        given = ids[:, :rows]
        types = (given == images.token).long()
        with torch.no_grad():
            return model(input_ids=given, pixel_values=pixels, token_type_ids=types).logits

    shorter, longer = logits(ids.shape[1] - 1), logits(ids.shape[1])[:, :-1]
    looks_ahead = bool((shorter - longer).abs().max() > 1e-5 * longer.abs().max())
    return replace(images, marks_text=looks_ahead)


@contextlib.contextmanager
def placing(images: Images) -> Iterator[None]:
    """While tracing: keeps the features of all images in one tensor, and places them by a gather.

    Models divide them into a list, by image or by entry, only to join them again. That would fix
    the number of images, or the batch.
    """
    listed = FakeTensor.tolist

    def sizes(x: FakeTensor) -> Any:
        return _ONE_PART if isinstance(x.numel(), torch.SymInt) else listed(x)

    with mock.patch.object(FakeTensor, "tolist", sizes), _Placing(images.features):
        yield


class _Placing(TorchFunctionMode):
    def __init__(self, features: tuple[int, int]) -> None:
        super().__init__()
        self.features = features

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator_name(func), kwargs or {}
        if name == "masked_scatter":
            return _place(self.features[0], *args, **kwargs)
        if name in ("__len__", "unbind") and args[0].shape[1:] == self.features:
            return 1 if name == "__len__" else (args[0].flatten(0, 1),)
        if name == "split" and args[-1] is _ONE_PART:
            return (args[0],)
        return func(*args, **kwargs)


def _place(image_rows: int, input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`masked_scatter` of whole rows, which also has a meaning for the start of a prompt.

    An entry's rows of `source` follow those of the entries before it, which only a whole prompt
    shows. Until then each is taken to have as many images as the others. Tokens that fit neither
    way index past the end, so that the graph fails where transformers' own check does.
    """
    rows, marked = source.reshape(-1, input.shape[-1]), mask[..., 0]
    flags = marked.long()
    counts = flags.sum(1, keepdim=True)
    total, ones = torch.ones_like(rows[:, 0], dtype=torch.long).sum(), torch.ones_like(counts)
    share = total // ones.sum()
    is_whole = counts.sum() == total
    taken = torch.where(is_whole, counts, share)
    last = torch.arange(flags.shape[1]) == flags.shape[1] - 1
    ends_in_image = (flags * last.long()).sum(1, keepdim=True) > 0
    ends_well = ends_in_image | (counts % image_rows == 0)  # no text follows a part of one
    is_even = total % (ones.sum() * image_rows) == 0
    fits = is_whole | (is_even & (counts <= share) & ends_well)
    indices = torch.where(fits, taken.cumsum(0) - taken + flags.cumsum(1) - 1, total)
    return torch.where(marked[..., None], torch.embedding(rows, indices * flags), input)
