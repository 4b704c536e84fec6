"""Tables with a token for each cell, whose rows are folded with their columns in several ways."""

import warnings

import pytest
import torch
from compiled_models import Compiled, assert_close
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from written_attention import HEADS, WIDTH
from written_tables import FEATURES, draw, padded_with_nan

from ortkv_models import Exported, Roles
from ortkv_models.layers import mlp, randomise


class Cells(nn.Module):
    def __init__(self, label_first, flat_by):
        super().__init__()
        self.label_first, self.flat_by = label_first, flat_by
        self.cell, self.label = nn.Linear(1, WIDTH), nn.Linear(1, WIDTH)
        self.layers = nn.ModuleList(
            nn.ModuleList([*(nn.Linear(WIDTH, 3 * WIDTH) for _ in "ab"), mlp(WIDTH, 40, WIDTH)])
            for _ in range(2)
        )
        randomise(self)

    def forward(self, rows, labels):
        known = labels.shape[1]
        rows, labels = padded_with_nan(rows, labels)
        parts = [self.cell(rows[..., None]), self.label(labels[..., None, None])]
        x = torch.cat(parts[::-1] if self.label_first else parts, 2)
        for across, down, feed in self.layers:
            x = attended(down, attended(across, x, None).transpose(1, 2), known)
            x = x.transpose(1, 2) if self.flat_by == "rows" else x
            x = x + feed(x.reshape(-1, WIDTH)).reshape(x.shape)
            x = x if self.flat_by == "rows" else x.transpose(1, 2)
        return x[:, known:, 0 if self.label_first else -1]


def attended(qkv, x, known):
    packed = qkv(x).reshape(-1, x.shape[2], 3, HEADS, WIDTH // HEADS)
    q, k, v = packed.permute(2, 0, 3, 1, 4).unbind(0)
    return x + sdpa(q, k[:, :, :known], v[:, :, :known]).transpose(1, 2).reshape(x.shape)


@pytest.mark.parametrize("flat_by", ["rows", "columns"])
@pytest.mark.parametrize("label_first", [False, True])
def test_only_keys_and_values_of_training_cells_are_kept(label_first, flat_by, tmp_path):
    path, example = tmp_path / "model.onnx", tuple(map(torch.from_numpy, draw(2, 11, 6).values()))
    axes = {"rows": {0: "batch", 1: "total"}, "labels": {0: "batch", 1: "known"}}
    names = {"input_names": [*axes], "output_names": ["y"]}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = Cells(label_first, flat_by).eval()
        torch.onnx.export(model, example, path, dynamo=False, dynamic_axes=axes, **names)
    table = Compiled(Exported(path, Roles(split={"rows": 1}), {}, "torchscript", []))
    feeds = draw(batch=3, known=50, asked=21)
    cache, outputs = table.answer(feeds, chunk=8)
    assert_close(outputs["y"], table.original(feeds)["y"])
    assert cache.nbytes <= 1.01 * 3 * 50 * (FEATURES + 1) * 2 * 2 * WIDTH * 4
