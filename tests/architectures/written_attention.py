"""Causal attention as people write it by hand: many spellings of masks, biases and positions.

Each takes the model, queries, keys and values `[batch, heads, rows, width]`, and its other inputs.
"""

import math

import torch
from torch import nn
from torch.nn.functional import conv1d, pad
from torch.nn.functional import scaled_dot_product_attention as sdpa

from ortkv_models.layers import mlp, randomise

VOCABULARY, WIDTH, HEADS, LIMIT, WINDOW = 50, 32, 4, 96, 5
LOWEST = torch.finfo(torch.float32).min
SLOPES = 2.0 ** -torch.arange(1.0, HEADS + 1)[:, None, None]
CAUSAL = {}


def causal(function):
    CAUSAL[function.__name__] = function
    return function


class Decoder(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.ModuleList(
            nn.ModuleList([nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), mlp(WIDTH, 40, WIDTH)])
            for _ in range(2)
        )
        self.table = nn.Parameter(torch.empty(2 * LIMIT, WIDTH // HEADS))
        randomise(self)
        self.register_buffer("seen", torch.ones(LIMIT, LIMIT).tril()[None, None])
        self.register_buffer("added", torch.full((LIMIT, LIMIT), -math.inf).triu(1))
        self.register_buffer(
            "band", torch.ones(LIMIT, LIMIT, dtype=torch.bool).tril().triu(-WINDOW)
        )
        steps = torch.arange(LIMIT)
        self.register_buffer("alibi", SLOPES * (steps - steps[:, None]) + self.added)

    def forward(self, ids, *given):
        x, (batch, rows) = self.embed(ids), ids.shape
        for norm, qkv, feed in self.layers:
            packed = qkv(norm(x)).reshape(batch, rows, 3, HEADS, WIDTH // HEADS)
            attended = self.attend(self, *packed.permute(2, 0, 3, 1, 4).unbind(0), *given)
            x = x + feed(attended.transpose(1, 2).reshape(batch, rows, WIDTH))
        return self.head(x)


def scores(q, k):
    return q @ k.transpose(-1, -2) / math.sqrt(WIDTH // HEADS)


def distance(q, dtype=torch.int64):
    """How far each key lies behind each row."""
    steps = torch.arange(q.shape[2], dtype=dtype)
    return steps[:, None] - steps[None, :]


def masked(logits, seen, hidden=-math.inf):
    return logits.masked_fill(~seen, hidden).softmax(-1)


def rotated(x, positions, width):
    angles = positions[..., None].float() * 100.0 ** -(torch.arange(width // 2) / width)
    a, b = x[..., 0:width:2], x[..., 1:width:2]
    turned = [a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()]
    return torch.cat([torch.stack(turned, -1).flatten(-2), x[..., width:]], -1)


@causal
def flag(m, q, k, v):
    return sdpa(q, k, v, is_causal=True)


@causal
def stored_ones(m, q, k, v):
    n = q.shape[2]
    return scores(q, k).masked_fill(m.seen[:, :, :n, :n] == 0, -math.inf).softmax(-1) @ v


@causal
def stored_bias(m, q, k, v):
    n = q.shape[2]
    return (scores(q, k) + m.added[:n, :n]).softmax(-1) @ v


@causal
def stored_window(m, q, k, v):
    n = q.shape[2]
    return sdpa(q, k, v, m.band[:n, :n])


@causal
def stored_alibi(m, q, k, v):
    n = q.shape[2]
    return sdpa(q, k, v, m.alibi[None, :, :n, :n])


@causal
def stored_from_its_end(m, q, k, v):
    n = q.shape[2]
    return (scores(q, k) + m.added[-n:, -n:]).softmax(-1) @ v


@causal
def upper_triangle(m, q, k, v):
    n = q.shape[2]
    return (scores(q, k) + torch.full((n, n), -math.inf).triu(1)).softmax(-1) @ v


@causal
def transposed_triangle(m, q, k, v):
    n = q.shape[2]
    seen = (torch.ones(n, n).triu() == 1).transpose(0, 1)
    bias = seen.float().masked_fill(seen == 0, -math.inf).masked_fill(seen == 1, 0.0)
    return (scores(q, k) + bias).softmax(-1) @ v


@causal
def logarithm(m, q, k, v):
    n = q.shape[2]
    return (scores(q, k) + torch.ones(n, n).tril().log()).softmax(-1) @ v


@causal
def summed_identity(m, q, k, v):
    return masked(scores(q, k), torch.eye(q.shape[2]).cumsum(0) > 0) @ v


@causal
def triangle_of_scores(m, q, k, v):
    logits = scores(q, k)
    return (logits.tril() + torch.full_like(logits, LOWEST).triu(1)).softmax(-1) @ v


@causal
def multiplied(m, q, k, v, padding):
    seen = m.seen[:, :, : q.shape[2], : q.shape[2]]
    logits = scores(q, k) * seen - 1e4 * (1 - seen)
    return (logits + (1.0 - padding[:, None, None].float()) * -1e4).softmax(-1) @ v


@causal
def mild_product(m, q, k, v, padding):
    seen = (distance(q) >= 0).float() * padding[:, None, None].float()
    return (scores(q, k) + (1.0 - seen) * -1e4).softmax(-1) @ v


@causal
def two_fills(m, q, k, v, padding):
    logits = scores(q, k).masked_fill(distance(q) < 0, -1e9)
    return masked(logits, padding[:, None, None] != 0, -1e9) @ v


@causal
def padding_on_both_axes(m, q, k, v, padding):
    real = padding != 0
    seen = real[:, None, :, None] & real[:, None, None] & (distance(q) >= 0)
    return masked(scores(q, k), seen, LOWEST) @ v


@causal
def empty_rows_opened(m, q, k, v, padding):
    seen = (padding[:, None, None] != 0) & (distance(q) >= 0)
    return sdpa(q, k, v, seen | (seen.sum(-1, keepdim=True) == 0))


@causal
def zeroed_after_softmax(m, q, k, v, padding):
    seen = (padding[:, None, None] != 0) & (distance(q) >= 0)
    return masked(scores(q, k), seen, LOWEST).masked_fill(~seen, 0.0) @ v


@causal
def alibi_by_distance(m, q, k, v):
    behind = distance(q, torch.float32)
    return masked(scores(q, k) - SLOPES * behind.abs(), behind >= 0) @ v


@causal
def alibi_inside_mask(m, q, k, v):
    behind = distance(q)
    return sdpa(q, k, v, torch.where(behind >= 0, -SLOPES * behind, -math.inf)[None])


@causal
def alibi_from_the_end(m, q, k, v):
    bias = SLOPES * torch.arange(1 - q.shape[2], 1)
    return masked(scores(q, k) + bias, distance(q) >= 0) @ v


@causal
def relative_bias(m, q, k, v):
    bias = m.table[distance(q).clamp(0, 7)][..., :HEADS].permute(2, 0, 1)
    return masked(scores(q, k) + bias, distance(q) >= 0) @ v


@causal
def relative_keys(m, q, k, v):
    bias = torch.einsum("bhid,ijd->bhij", q, m.table[distance(q) + LIMIT])
    return masked(scores(q, k) + bias, distance(q) >= 0) @ v


@causal
def window_with_sinks(m, q, k, v):
    near = (distance(q) < WINDOW) | (torch.arange(q.shape[2]) < 2)
    return sdpa(q, k, v, near & (distance(q) >= 0))


@causal
def within_blocks(m, q, k, v):
    block = torch.arange(q.shape[2]) // WINDOW
    return sdpa(q, k, v, (block[:, None] == block) & (distance(q) >= 0))


def packed(q, k, v, positions):
    """A new sequence begins wherever the positions do not go up by one."""
    before = torch.cat([positions[:1] - 1, positions[:-1]])
    sequence = (positions - before != 1).long().cumsum(0)
    return sdpa(q, k, v, (sequence[:, None] == sequence) & (distance(q) >= 0))


@causal
def one_packed_sequence(m, q, k, v):
    return packed(q, k, v, torch.arange(q.shape[2]))


@causal
def packed_single_rows(m, q, k, v):
    return packed(q, k, v, 2 * torch.arange(q.shape[2]))


@causal
def packed_sequences(m, q, k, v):
    return packed(q, k, v, torch.arange(q.shape[2]) % 7)


@causal
def dilated(m, q, k, v):
    return sdpa(q, k, v, (distance(q) % 2 == 0) & (distance(q) >= 0))


@causal
def partial_rope_at_given_positions(m, q, k, v, padding, positions):
    q, k = (rotated(x, positions[:, None], 4) for x in (q, k))
    return masked(scores(q, k), (padding[:, None, None] != 0) & (distance(q) >= 0), LOWEST) @ v


@causal
def rope_that_skips_padding(m, q, k, v, padding):
    positions = (padding.cumsum(1) - 1).masked_fill(padding == 0, 1)
    q, k = (rotated(x, positions[:, None], 8) for x in (q, k))
    return masked(scores(q, k), (padding[:, None, None] != 0) & (distance(q) >= 0), LOWEST) @ v


@causal
def mask_from_given_positions(m, q, k, v, positions):
    return sdpa(q, k, v, positions[:, None, :, None] >= positions[:, None, None])


@causal
def groups_interleaved(m, q, k, v):
    return flag(m, q, *(x[:, :2].repeat_interleave(2, 1) for x in (k, v)))


@causal
def groups_tiled(m, q, k, v):
    return flag(m, q, *(x[:, :2].repeat(1, 2, 1, 1) for x in (k, v)))


@causal
def groups_by_einsum(m, q, k, v):
    logits = torch.einsum("bgrid,bgjd->bgrij", q.unflatten(1, (2, 2)), k[:, :2])
    weights = masked(logits, distance(q) >= 0)
    return torch.einsum("bgrij,bgjd->bgrid", weights, v[:, :2]).flatten(1, 2)


@causal
def soft_capped(m, q, k, v):
    return masked(3 * torch.tanh(scores(q, k) / 3), distance(q) >= 0) @ v


@causal
def maximum_subtracted(m, q, k, v):
    logits = scores(q, k).masked_fill(distance(q) < 0, LOWEST)
    return (logits - logits.amax(-1, keepdim=True)).softmax(-1) @ v


@causal
def softmax_written_out(m, q, k, v):
    logits = scores(q, k).masked_fill(distance(q) < 0, -math.inf)
    weights = (logits - logits.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


@causal
def sink_column(m, q, k, v):
    logits = scores(q, k).masked_fill(distance(q) < 0, LOWEST)
    sinks = m.table[:HEADS, :1, None].expand(q.shape[0], -1, q.shape[2], -1)
    return torch.cat([logits, sinks], -1).softmax(-1)[..., :-1] @ v


@causal
def learned_prefix(m, q, k, v):
    prefix = m.table[:3].expand(q.shape[0], HEADS, -1, -1)
    seen = pad(distance(q) >= 0, (3, 0), value=True)
    return sdpa(q, torch.cat([prefix, k], 2), torch.cat([prefix, v], 2), seen)


@causal
def no_softmax(m, q, k, v):
    return (scores(q, k) * (distance(q) >= 0) * 0.9 ** distance(q).clamp(min=0)) @ v


@causal
def running_mean(m, q, k, v):
    return flag(m, q, k, v.cumsum(2) / torch.arange(1, q.shape[2] + 1)[:, None])


@causal
def shifted_keys(m, q, k, v):
    return flag(m, q, k + pad(k, (0, 0, 1, -1)), v)


@causal
def convolved_keys(m, q, k, v):
    batch, _, rows, width = k.shape
    channels = k.transpose(2, 3).reshape(batch, WIDTH, rows)
    channels = conv1d(channels, m.table[:WIDTH, None, :3], padding=2, groups=WIDTH)[..., :rows]
    return flag(m, q, channels.reshape(batch, HEADS, width, rows).transpose(2, 3), v)


@causal
def square_flags(m, q, k, v, square):
    return sdpa(q, k, v, square)


@causal
def square_bias(m, q, k, v, bias):
    return (scores(q, k) + bias).softmax(-1) @ v


# These look causal at a glance, or on short inputs. Each must be refused or trip a guard.
LEAKY = {
    "one_ahead": lambda m, q, k, v: sdpa(q, k, v, distance(q) >= -1),
    "far_ahead": lambda m, q, k, v: sdpa(q, k, v, (distance(q) >= 0) | (distance(q) < -30)),
    "late_rows_look_ahead": lambda m, q, k, v: sdpa(
        q, k, v, (distance(q) >= 0) | (torch.arange(q.shape[2])[:, None] > 30)
    ),
    "blocks_see_themselves": lambda m, q, k, v: sdpa(
        q, k, v, distance(q) > torch.arange(q.shape[2])[:, None] % 4 - 4
    ),
    "masked_after_softmax": lambda m, q, k, v: scores(q, k).softmax(-1).tril() @ v,
    "penalty": lambda m, q, k, v: masked(scores(q, k), distance(q) >= 0, -8.0) @ v,
    "scaled_by_length": lambda m, q, k, v: flag(m, q * torch.ones(q.shape[2]).sum().log(), k, v),
    "centred_keys": lambda m, q, k, v: flag(m, q, k, v - v.mean(2, keepdim=True)),
    "capped_after_mask": lambda m, q, k, v: (
        scores(q, k).masked_fill(distance(q) < 0, LOWEST).tanh().softmax(-1) @ v
    ),
    "window_from_the_end": lambda m, q, k, v: (
        masked(
            scores(q, k), (distance(q) >= 0) & (torch.arange(q.shape[2]) + 35 > q.shape[2]), LOWEST
        )
        @ v
    ),
}
