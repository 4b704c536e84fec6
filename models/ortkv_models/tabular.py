"""A small in-context tabular classifier whose training and test rows are kept apart by a mask."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ortkv_models.layers import mlp


class TabularTransformer(nn.Module):
    """Class logits for `rows`, the first of which are the training rows that `labels` describes.

    Every row attends to the training rows only, and with `attend_self` also to itself.
    """

    def __init__(
        self,
        features: int = 8,
        classes: int = 4,
        width: int = 64,
        heads: int = 4,
        layers: int = 3,
        attend_self: bool = False,
    ) -> None:
        super().__init__()
        self.attend_self = attend_self
        self.embed_row = nn.Linear(features, width)
        self.embed_label = nn.Embedding(classes, width)
        self.layers = nn.ModuleList(_Layer(width, heads) for _ in range(layers))
        self.head = nn.Linear(width, classes)

    def forward(self, rows: Tensor, labels: Tensor) -> Tensor:
        total, training = rows.shape[1], labels.shape[1]
        known = functional.pad(self.embed_label(labels), (0, 0, 0, total - training))
        tokens = self.embed_row(rows) + known
        index = torch.arange(total, device=rows.device)
        visible = (index < training).expand(total, total)
        if self.attend_self:
            visible = visible | (index[:, None] == index)
        for layer in self.layers:
            tokens = layer(tokens, visible)
        return self.head(tokens)


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.head_size = heads, width // heads
        self.qkv = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        self.mlp = mlp(width, 2 * width, width)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, tokens: Tensor, visible: Tensor) -> Tensor:
        batch, length, _ = tokens.shape
        qkv = self.qkv(tokens).reshape(batch, length, 3, self.heads, self.head_size)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        attended = functional.scaled_dot_product_attention(q, k, v, attn_mask=visible)
        tokens = self.attention_norm(tokens + self.output(attended.transpose(1, 2).flatten(2)))
        return self.mlp_norm(tokens + self.mlp(tokens))
