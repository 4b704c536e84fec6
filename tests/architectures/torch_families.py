"""Small models in plain PyTorch, of families that transformers does not have."""

import numpy as np
import torch
from torch import nn

from ortkv_models.export.recipe import Recipe
from ortkv_models.layers import mlp, randomise
from ortkv_models.result import Roles

WIDTH, HEADS, FEATURES = 32, 4, 3


def attention():
    return nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)


def attend(layer, rows, context):
    return rows + layer(rows, context, context, need_weights=False)[0]


class PassedMask(nn.Module):
    """`torch.nn.Transformer`'s decoder, with its causal mask as an input."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerDecoderLayer(WIDTH, HEADS, 48, batch_first=True)
        self.decoder = nn.TransformerDecoder(layer, 2)

    def forward(self, memory, target, mask):
        return self.decoder(target, memory, tgt_mask=mask, tgt_is_causal=False)


class CellTable(nn.Module):
    """Like TabPFN: a token for each cell, and attention along rows and columns in turn."""

    def __init__(self):
        super().__init__()
        self.cell, self.label, self.head = (
            nn.Linear(a, b) for a, b in [(2, WIDTH), (1, WIDTH), (WIDTH, 2)]
        )
        self.layers = nn.ModuleList(
            nn.ModuleList([attention(), attention(), mlp(WIDTH, 48, WIDTH)]) for _ in range(2)
        )

    def forward(self, rows, labels):
        batch, total, columns = rows.shape
        known = labels.shape[1]
        constant = (rows == rows[:, :1]).all(1, keepdim=True).float().expand_as(rows)
        cells = torch.stack([rows - rows[:, :known].mean(1, keepdim=True), constant], -1)
        filled = torch.cat([labels, labels.mean(1, keepdim=True).expand(-1, total - known)], 1)
        x = torch.cat([self.cell(cells), self.label(filled[:, :, None, None])], 2)
        for across, down, feed in self.layers:
            x = x.reshape(batch * total, columns + 1, WIDTH)
            x = attend(across, x, x).reshape(batch, total, columns + 1, WIDTH).transpose(1, 2)
            x = x.reshape(batch * (columns + 1), total, WIDTH)
            x = attend(down, x, x[:, :known]).reshape(-1, WIDTH)
            x = (x + feed(x)).reshape(batch, columns + 1, total, WIDTH).transpose(1, 2)
        return self.head(x[:, known:, -1])


class NeuralProcess(nn.Module):
    """Attentive: a pooled summary of the context, and cross-attention to its points."""

    def __init__(self):
        super().__init__()
        self.position, self.pair = mlp(FEATURES, WIDTH, WIDTH), mlp(FEATURES + 1, WIDTH, WIDTH)
        self.among, self.cross, self.head = attention(), attention(), mlp(3 * WIDTH, WIDTH, 2)

    def forward(self, context, observed, targets):
        pairs = self.pair(torch.cat([context, observed], -1))
        pairs, asked = attend(self.among, pairs, pairs), self.position(targets)
        near = self.cross(asked, self.position(context), pairs)[0]
        summary = pairs.mean(1, keepdim=True).expand(-1, targets.shape[1], -1)
        return self.head(torch.cat([asked, near, summary], -1))


class PerceiverIO(nn.Module):
    def __init__(self):
        super().__init__()
        self.latents = nn.Parameter(torch.empty(6, WIDTH))
        self.embed, self.head = mlp(FEATURES, WIDTH, WIDTH), mlp(WIDTH, WIDTH, 2)
        self.encode, self.process, self.decode = attention(), attention(), attention()

    def forward(self, context, targets):
        latents = self.latents.expand(context.shape[0], -1, -1)
        latents = attend(self.encode, latents, self.embed(context))
        latents = attend(self.process, latents, latents)
        return self.head(attend(self.decode, self.embed(targets), latents))


class Slices(nn.Module):
    """Like Transolver: points pool into slices, which attend to one another and are spread back."""

    def __init__(self, pool_targets):
        super().__init__()
        self.pool_targets = pool_targets
        self.embed, self.head = mlp(FEATURES, WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        self.layers = nn.ModuleList(
            nn.ModuleList([nn.Linear(WIDTH, 6), attention(), mlp(WIDTH, 48, WIDTH)])
            for _ in range(2)
        )

    def forward(self, context, targets):
        x, known = self.embed(torch.cat([context, targets], 1)), context.shape[1]
        pooled = slice(None if self.pool_targets else known)
        for assign, among, feed in self.layers:
            weights = assign(x).softmax(-1)
            slices = torch.einsum("bng,bnc->bgc", weights[:, pooled], x[:, pooled])
            slices = slices / (weights[:, pooled].sum(1)[..., None] + 1e-5)
            x = x + torch.einsum("bgc,bng->bnc", attend(among, slices, slices), weights)
            x = x + feed(x)
        return self.head(x[:, known:])


_POINTS = {"context": ("batch", "known", FEATURES), "targets": ("batch", "asked", FEATURES)}
_ASKED = Roles(query=["targets"])
FAMILIES = {
    "passed_mask": (
        PassedMask,
        {
            "memory": ("batch", "known", WIDTH),
            "target": ("batch", "total", WIDTH),
            "mask": ("total", "total"),
        },
        Roles(grow={"target": 1, "mask": 0}),
    ),
    "cell_table": (
        CellTable,
        {"rows": ("batch", "total", FEATURES), "labels": ("batch", "known")},
        Roles(split={"rows": 1}),
    ),
    "neural_process": (NeuralProcess, _POINTS | {"observed": ("batch", "known", 1)}, _ASKED),
    "perceiver_io": (PerceiverIO, _POINTS, _ASKED),
    "anchored_slices": (lambda: Slices(pool_targets=False), _POINTS, _ASKED),
    "shared_slices": (lambda: Slices(pool_targets=True), _POINTS, _ASKED),
}


def _draw(shapes, rng):
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    if "mask" in feeds:
        feeds["mask"] = np.triu(np.full_like(feeds["mask"], -np.inf), 1)
    return feeds


def draw(family, batch, known, asked, seed=0):
    lengths = {"batch": batch, "known": known, "asked": asked, "total": known + asked}
    shapes = {
        name: tuple(lengths.get(dim, dim) for dim in shape)
        for name, shape in FAMILIES[family][1].items()
    }
    return _draw(shapes, np.random.default_rng(seed))


def recipe(family):
    make, shapes, roles = FAMILIES[family]
    model = make()
    randomise(model)
    example = {name: torch.from_numpy(x) for name, x in draw(family, 2, 11, 7, seed=1).items()}
    axes = {
        name: {axis: dim for axis, dim in enumerate(shape) if isinstance(dim, str)}
        for name, shape in shapes.items()
    }
    lengths = [{"batch": 3, "known": 40, "asked": 9, "total": 49}]
    return Recipe(model.eval(), example, axes, roles, ["output"], lengths=lengths, draw=_draw)
