"""Functions that many of transformers' models share, restated by name while a model is traced.

Each is a whole algorithm whose operators, taken one by one, do not trace or do not show that it
is causal. The check still runs transformers' own.
"""

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn


@contextlib.contextmanager
def restating_transformers(model: nn.Module) -> Iterator[None]:
    homes = {sys.modules.get(type(layer).__module__) for layer in model.modules()}
    with contextlib.ExitStack() as undo:
        if moe := sys.modules.get("transformers.integrations.moe"):
            # The one form that traces. `experts.py` then groups its rows by expert.
            forward = moe.ALL_EXPERTS_FUNCTIONS["batched_mm"]
            undo.enter_context(
                mock.patch.object(moe.ExpertsInterface, "get_interface", return_value=forward)
            )
        for home in filter(None, homes):
            for functions in _TOGETHER:
                if all(name in vars(home) for name in functions):
                    undo.enter_context(mock.patch.multiple(home, **functions))
        yield


def _present_tokens(*, inputs_embeds: Tensor, attention_mask: Tensor | None, **_: Any) -> Tensor:
    if attention_mask is None:
        return inputs_embeds.new_ones(inputs_embeds.shape[:2], dtype=torch.bool)
    return attention_mask != 0


def _keys_in_place(keys: Tensor, *_: Any, **__: Any) -> Tensor:
    return keys


def _best_keys(scores: Tensor, present: Tensor, budget: int, **_: Any) -> Tensor:
    """True at each row's `budget` best keys so far. Of equal ones, the earliest."""
    positions = torch.arange(scores.shape[-1], device=scores.device)
    visible = (positions <= positions[:, None]) & present[:, None] & present[:, :, None]
    scores = torch.where(visible, scores, -math.inf)
    enough = torch.cat([scores, scores.new_full((*scores.shape[:-1], budget), -math.inf)], -1)
    best = enough.topk(budget).values
    last = best[..., -1:]
    tied, places = scores == last, (best == last).sum(-1, keepdim=True)
    return visible & ((scores > last) | (tied & (tied.long().cumsum(-1) <= places)))


def _mask_of_chosen(config: Any, topk_indices: Tensor, query_states: Tensor, **_: Any) -> Tensor:
    chosen = topk_indices[:, None]
    return torch.where(chosen, query_states.new_zeros(()), torch.finfo(query_states.dtype).min)


# Each group replaces its functions in a file that has them all, since they agree on a format.
_TOGETHER: list[dict[str, Any]] = [
    # Sparse attention. The originals pack the keys, choose among them and scatter the indices
    # into a mask. These leave the keys where they are, and hand on the mask.
    {
        "create_compression_mask": _present_tokens,
        "prepare_indexer_keys": _keys_in_place,
        "select_indexer_tokens": _best_keys,
        "build_attention_mask_from_topk": _mask_of_chosen,
    },
]
