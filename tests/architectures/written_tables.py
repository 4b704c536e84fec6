"""In-context models as people write them by hand: ways to keep test rows from the training rows.

Each attention takes queries, keys and values `[batch, heads, rows, width]` and the training count.
"""

import math
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn.functional import pad
from torch.nn.functional import scaled_dot_product_attention as sdpa
from written_attention import HEADS, LOWEST, WIDTH, masked, scores

from ortkv_models.layers import mlp, randomise

FEATURES = 3


def sliced(q, k, v, known):
    return sdpa(q, k[:, :, :known], v[:, :, :known])


def two_calls(q, k, v, known):
    return torch.cat([sliced(part, k, v, known) for part in (q[:, :, :known], q[:, :, known:])], 2)


def first_head_for_test_rows(q, k, v, known):
    shared = (x[:, :1].expand(-1, HEADS, -1, -1) for x in (k, v))
    return torch.cat(
        [sliced(q[:, :, :known], k, v, known), sliced(q[:, :, known:], *shared, known)], 2
    )


def compared(q, k, v, known):
    return masked(scores(q, k), torch.arange(q.shape[2]) < known, LOWEST) @ v


def assigned(q, k, v, known):
    bias = torch.zeros(q.shape[2], q.shape[2])
    bias[:, known:] = -math.inf
    return (scores(q, k) + bias).softmax(-1) @ v


def assigned_to_scores(q, k, v, known):
    logits = scores(q, k)
    logits[..., known:] = -math.inf
    return logits.softmax(-1) @ v


def concatenated(q, k, v, known):
    seen = torch.cat([torch.ones(known), torch.zeros(q.shape[2] - known)])
    return (scores(q, k) + (1 - seen) * -1e4).softmax(-1) @ v


def soft_capped(q, k, v, known):
    return masked(3 * torch.tanh(scores(q, k) / 3), torch.arange(q.shape[2]) < known) @ v


def and_itself(q, k, v, known):
    seen = torch.zeros(q.shape[2], q.shape[2]) == 0
    seen[:, known:] = False
    seen = seen | (torch.eye(q.shape[2]) == 1)
    bias = seen.float().masked_fill(~seen, -math.inf).masked_fill(seen, 0.0)
    return (scores(q, k) + bias).softmax(-1) @ v


def causal_after_the_prefix(q, k, v, known):
    steps = torch.arange(q.shape[2])
    return sdpa(q, k, v, (steps < known) | (steps <= steps[:, None]))


def queries_see_all(q, k, v, known):
    steps = torch.arange(q.shape[2])
    return sdpa(q, k, v, (steps < known) | (steps[:, None] >= known))


def padded_with_zeros(rows, labels):
    return rows, pad(labels, (0, rows.shape[1] - labels.shape[1]))


def padded_with_nan(rows, labels):
    unknown = torch.full_like(rows[:, labels.shape[1] :, 0], math.nan)
    labels = torch.cat([labels, unknown], 1)
    return rows, torch.where(labels.isnan(), -2.0, labels)


def labels_assigned(rows, labels):
    filled = torch.zeros_like(rows[..., 0])
    filled[:, : labels.shape[1]] = labels
    return rows, filled


def standardised(rows, labels):
    training = rows[:, : labels.shape[1]]
    rows = (rows - training.mean(1, keepdim=True)) / (training.std(1, keepdim=True) + 1e-3)
    return padded_with_zeros(rows, labels)


def constant_by_count(rows, labels):
    varied = (rows[:, 1:] == rows[:, :1]).sum(1) != rows.shape[1] - 1
    used = varied.sum(-1, keepdim=True).clamp(min=1)
    return padded_with_zeros(rows * (varied / used)[:, None], labels)


def constant_by_any(rows, labels):
    return padded_with_zeros(torch.where((rows != rows[:, :1]).any(1, True), rows, 0.0), labels)


def constant_by_range(rows, labels):
    varied = rows.amax(1, keepdim=True) > rows.amin(1, keepdim=True)
    return padded_with_zeros(rows * varied, labels)


def constant_by_deviation(rows, labels):
    return padded_with_zeros(rows * (rows.std(1, keepdim=True) > 1e-6), labels)


def any_missing(rows, labels):
    missing = rows.isnan().any(1, keepdim=True)
    return padded_with_zeros(torch.where(rows.isnan(), 0.0, rows) + missing, labels)


INDEPENDENT = [
    sliced,
    two_calls,
    first_head_for_test_rows,
    compared,
    assigned,
    assigned_to_scores,
    concatenated,
    soft_capped,
    and_itself,
]
ROWS_MEET = [causal_after_the_prefix, queries_see_all]
ENCODINGS = [padded_with_nan, labels_assigned, standardised]
STATISTICS = [constant_by_count, constant_by_any, constant_by_range, constant_by_deviation]
TABLES = {f.__name__: (padded_with_zeros, f) for f in INDEPENDENT + ROWS_MEET}
TABLES |= {f.__name__: (f, sliced) for f in [*ENCODINGS, *STATISTICS, any_missing]}


class Table(nn.Module):
    def __init__(self, encode, attend):
        super().__init__()
        self.encode, self.attend = encode, attend
        self.row, self.label = nn.Linear(FEATURES, WIDTH), mlp(1, WIDTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.ModuleList([nn.Linear(WIDTH, 3 * WIDTH), mlp(WIDTH, 40, WIDTH)]) for _ in range(2)
        )
        randomise(self)

    def forward(self, rows, labels):
        (batch, total, _), known = rows.shape, labels.shape[1]
        rows, labels = self.encode(rows, labels)
        x = self.row(rows) + self.label(labels[..., None])
        for qkv, feed in self.layers:
            packed = qkv(x).reshape(batch, total, 3, HEADS, WIDTH // HEADS)
            attended = self.attend(*packed.permute(2, 0, 3, 1, 4).unbind(0), known)
            x = x + feed(attended.transpose(1, 2).reshape(batch, total, WIDTH))
        return x[:, known:]


def draw(batch, known, asked, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "rows": rng.standard_normal((batch, known + asked, FEATURES), np.float32),
        "labels": rng.integers(3, size=(batch, known)).astype(np.float32),
    }


def export(name, path, exporter):
    example = tuple(map(torch.from_numpy, draw(2, 11, 6).values()))
    axes = {"rows": {0: "batch", 1: "total"}, "labels": {0: "batch", 1: "known"}}
    options = {"dynamo": False, "dynamic_axes": axes}
    if exporter == "dynamo":
        options = {"dynamic_shapes": axes, "verbose": False}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = Table(*TABLES[name]).eval()
        torch.onnx.export(model, example, path, input_names=[*axes], output_names=["y"], **options)
