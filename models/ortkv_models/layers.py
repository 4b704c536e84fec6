"""The layers that AB-UPT is made of."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

Rotation = tuple[Tensor, Tensor]
KeysValues = tuple[Tensor, Tensor]


def randomise(model: nn.Module, seed: int = 0) -> None:
    """Give weights the scale `fan_in ** -0.5`, and make biases non-zero.

    At default initialisation attention is almost uniform, so a wrong key would go unnoticed.
    """
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * parameter[0].numel() ** -0.5)
            else:
                parameter.copy_(0.1 * noise + (0 if name.endswith("bias") else 1))


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


class Waves(nn.Module):
    """Cosines and sines of 3-D positions: `count` of each, shared out between the axes."""

    frequencies: Tensor

    def __init__(self, count: int, lowest: float, highest: float) -> None:
        super().__init__()
        band = torch.logspace(math.log10(lowest), math.log10(highest), count // 3)
        spare = count % 3  # frequency zero: RoPE leaves these features as they are
        frequencies = functional.pad(torch.block_diag(band, band, band), (0, spare))
        self.register_buffer("frequencies", frequencies)

    def forward(self, positions: Tensor) -> Rotation:
        angles = positions @ self.frequencies
        return angles.cos(), angles.sin()

    def features(self, positions: Tensor) -> Tensor:
        return torch.cat(self(positions), dim=-1)


def rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    """Rotary embedding of `[batch, heads, points, features]`."""
    cos, sin = (part.unsqueeze(1) for part in rotation)
    real, imaginary = heads.chunk(2, dim=-1)
    return torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin], dim=-1)


class SupernodePooling(nn.Module):
    """Each supernode averages messages from its nearest geometry points within a radius."""

    def __init__(self, width: int, waves: Waves, neighbours: int, radius: float) -> None:
        super().__init__()
        self.waves, self.neighbours, self.radius = waves, neighbours, radius
        self.message = mlp(3, width, width)
        self.project = nn.Linear(2 * width, width)

    def forward(self, geometry: Tensor, supernodes: Tensor) -> Tensor:
        # Points far outside every radius, so that TopK has enough for a geometry of any size.
        geometry = functional.pad(geometry, (0, 0, 0, self.neighbours), value=1e3 * self.radius)
        closeness = 2 * supernodes @ geometry.transpose(1, 2) - geometry.square().sum(-1)[:, None]
        nearest = closeness.topk(self.neighbours, dim=-1).indices
        points = geometry.gather(1, nearest.flatten(1)[..., None].expand(-1, -1, 3))
        points = points.reshape(geometry.shape[0], -1, self.neighbours, 3)
        offsets = (points - supernodes[:, :, None]) / self.radius
        weights = (1 - offsets.square().sum(-1, keepdim=True)).relu()
        pooled = (self.message(offsets) * weights).sum(2) / (weights.sum(2) + 1e-2)
        return self.project(torch.cat([pooled, self.waves.features(supernodes)], dim=-1))


class Block(nn.Module):
    """A pre-norm transformer block, in steps, so that the caller chooses who attends to whom."""

    def __init__(self, width: int, heads: int, mlp_ratio: int) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = mlp(width, mlp_ratio * width, width)

    def project(self, tokens: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = map(self._split_heads, self.qkv(self.attention_norm(tokens)).chunk(3, dim=-1))
        return rotate(q, rotation), rotate(k, rotation), v

    def project_q(self, tokens: Tensor, rotation: Rotation) -> Tensor:
        q = self._project_part(tokens, slice(None, self.width))
        return rotate(self._split_heads(q), rotation)

    def project_kv(self, tokens: Tensor, rotation: Rotation) -> KeysValues:
        kv = self._project_part(tokens, slice(self.width, None))
        k, v = map(self._split_heads, kv.chunk(2, dim=-1))
        return rotate(k, rotation), v

    def finish(self, tokens: Tensor, attended: Tensor) -> Tensor:
        tokens = tokens + self.output(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(self.mlp_norm(tokens))

    def forward(self, tokens: Tensor, rotation: Rotation, context: KeysValues) -> Tensor:
        """Attend to keys and values that are already projected."""
        q = self.project_q(tokens, rotation)
        return self.finish(tokens, functional.scaled_dot_product_attention(q, *context))

    def _project_part(self, tokens: Tensor, rows: slice) -> Tensor:
        normed = self.attention_norm(tokens)
        return functional.linear(normed, self.qkv.weight[rows], self.qkv.bias[rows])

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], -1, self.heads, self.width // self.heads).transpose(1, 2)
