"""transformers' sparse attention, in which an indexer chooses the keys that each row may see.

The originals pack the keys, choose among them and scatter the indices into a mask, none of which
shows that it is causal. These leave the keys where they are, and hand on the mask. Where the
originals pass running counts of tokens, these pass `present`: true where a token is not padding.
"""

import math
from typing import Any

import torch
from torch import Tensor


def _present_tokens(*, inputs_embeds: Tensor, attention_mask: Tensor | None, **_: Any) -> Tensor:
    if attention_mask is None:
        return inputs_embeds.new_ones(inputs_embeds.shape[:2], dtype=torch.bool)
    return attention_mask != 0


def _keys_in_place(keys: Tensor, *_: Any, **__: Any) -> Tensor:
    return keys


def _best_keys(scores: Tensor, present: Tensor, budget: int, **_: Any) -> Tensor:
    return _best(scores, _visible(present), budget)


def _groups_in_place(
    states: Tensor, present: Tensor, group_size: int, **_: Any
) -> tuple[Tensor, None]:
    """For every token, the group that would end with it. Padding is passed over."""
    counts, visible = present.long().cumsum(-1), _visible(present)
    behind = counts[:, :, None] - counts[:, None]
    picks = [visible & (behind == distance) for distance in reversed(range(group_size))]
    return torch.stack([pick.to(states.dtype) @ states for pick in picks], 2), None


def _best_groups(
    scores: Tensor,
    present: Tensor,
    budget: int,
    group_size: int,
    include_tail: bool = True,
    **_: Any,
) -> Tensor:
    """True at the tokens of each row's best whole groups, which are scored at their last token."""
    counts, visible, most = present.long().cumsum(-1), _visible(present), budget // group_size
    columns = counts[:, None]
    ends = _best(scores, visible & (columns % group_size == 0), most)
    # A token belongs to the first chosen group that ends no earlier, or to none.
    chosen_counts = -_top(torch.where(ends, -columns.float(), -math.inf), most + 1)
    next_end = chosen_counts.gather(-1, ends.long().cumsum(-1) - ends.long())
    chosen = next_end - columns.float() < group_size
    if include_tail:
        chosen = chosen | (columns > (counts - counts % group_size)[:, :, None])
    return visible & chosen


def _mask_of_chosen(config: Any, topk_indices: Tensor, query_states: Tensor, **_: Any) -> Tensor:
    chosen = topk_indices[:, None]
    return torch.where(chosen, query_states.new_zeros(()), torch.finfo(query_states.dtype).min)


def _visible(present: Tensor) -> Tensor:
    positions = torch.arange(present.shape[-1], device=present.device)
    return (positions <= positions[:, None]) & present[:, None] & present[:, :, None]


def _best(scores: Tensor, candidates: Tensor, count: int) -> Tensor:
    """True at each row's `count` best candidates. Of equal ones, the earliest."""
    scores = torch.where(candidates, scores, -math.inf)
    best = _top(scores, count)
    last = best[..., -1:]
    tied, places = scores == last, (best == last).sum(-1, keepdim=True)
    return candidates & ((scores > last) | (tied & (tied.long().cumsum(-1) <= places)))


def _top(values: Tensor, count: int) -> Tensor:
    """In descending order, and -inf where there are too few."""
    spare = values.new_full((*values.shape[:-1], count), -math.inf)
    return torch.cat([values, spare], -1).topk(count).values


_MASKS = {
    "create_compression_mask": _present_tokens,
    "build_attention_mask_from_topk": _mask_of_chosen,
}
BY_TOKEN = _MASKS | {"prepare_indexer_keys": _keys_in_place, "select_indexer_tokens": _best_keys}
BY_GROUP = _MASKS | {
    "prepare_compression_groups": _groups_in_place,
    "select_compression_indices": _best_groups,
}
