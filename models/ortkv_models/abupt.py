"""AB-UPT (anchored-branched universal physics transformer), written from its description."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention as attend

from ortkv_models.layers import Block, KeysValues, Rotation, SupernodePooling, Waves, mlp

SURFACE, VOLUME = DOMAINS = (0, 1)


@dataclass(frozen=True)
class Config:
    """The defaults are the published size."""

    width: int = 192
    heads: int = 3
    physics_blocks: int = 10
    """One perceiver block, then self- and cross-domain anchor attention in turn."""
    decoder_blocks: int = 2
    mlp_ratio: int = 4
    neighbours: int = 32
    radius: float = 0.5
    frequencies: tuple[float, float] = (0.5, 5.0)


PUBLISHED = Config()
TINY = Config(width=24, heads=2, physics_blocks=3, decoder_blocks=1, mlp_ratio=2, neighbours=4)
FLOW = Config(width=64, heads=2, physics_blocks=3, decoder_blocks=1, mlp_ratio=2, neighbours=8)


@dataclass(frozen=True)
class AnchorCache:
    """Keys and values of the supernodes, and for each domain those that each block attends to."""

    geometry: KeysValues
    domains: tuple[list[KeysValues], list[KeysValues]]

    @property
    def nbytes(self) -> int:
        pairs = [self.geometry, *self.domains[SURFACE], *self.domains[VOLUME]]
        return sum(k.nbytes + v.nbytes for k, v in pairs)


class ABUPT(nn.Module):
    """Surface pressure and volume velocity at query points. Every input is `[batch, points, 3]`.

    `forward` runs anchors and queries as one sequence, and is what gets exported. `prime` and
    `query` are the hand-written cache that benchmarks compare with.
    """

    def __init__(self, config: Config = PUBLISHED) -> None:
        super().__init__()
        width = config.width

        def blocks(count: int) -> nn.ModuleList:
            return nn.ModuleList(Block(width, config.heads, config.mlp_ratio) for _ in range(count))

        self.waves = Waves(width // 2, *config.frequencies)
        self.rope = Waves(width // config.heads // 2, *config.frequencies)
        self.pooling = SupernodePooling(width, self.waves, config.neighbours, config.radius)
        self.geometry_block = Block(width, config.heads, config.mlp_ratio)
        self.embeddings = nn.ModuleList(mlp(width, width, width) for _ in DOMAINS)
        self.perceiver = Block(width, config.heads, config.mlp_ratio)
        self.physics = blocks(config.physics_blocks - 1)
        self.decoders = nn.ModuleList(blocks(config.decoder_blocks) for _ in DOMAINS)
        self.heads = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, fields)) for fields in (1, 3)
        )

    def forward(
        self,
        geometry: Tensor,
        supernodes: Tensor,
        surface_anchors: Tensor,
        volume_anchors: Tensor,
        surface_queries: Tensor,
        volume_queries: Tensor,
    ) -> tuple[Tensor, Tensor]:
        points = [
            torch.cat([surface_anchors, surface_queries], dim=1),
            torch.cat([volume_anchors, volume_queries], dim=1),
        ]
        anchors = [surface_anchors.shape[1], volume_anchors.shape[1]]
        (pressure, velocity), _ = self.run(geometry, supernodes, points, anchors)
        return pressure[:, anchors[SURFACE] :], velocity[:, anchors[VOLUME] :]

    def run(
        self, geometry: Tensor, supernodes: Tensor, points: list[Tensor], anchors: list[int]
    ) -> tuple[list[Tensor], AnchorCache]:
        """Each domain's field at all of its `points`, the first `anchors` of which are attended."""
        cache = AnchorCache(self._encode_geometry(geometry, supernodes), ([], []))
        lengths = [part.shape[1] for part in points]
        rotation = self.rope(torch.cat(points, dim=1))
        tokens = torch.cat([self._embed(d, points[d]) for d in DOMAINS], dim=1)
        tokens = self.perceiver(tokens, rotation, cache.geometry)

        def attend_anchors(domain: int, q: Tensor, k: Tensor, v: Tensor, count: int) -> Tensor:
            context = k[:, :, :count], v[:, :, :count]
            cache.domains[domain].append(context)
            return attend(q, *context)

        for index, block in enumerate(_blocks(self.physics)):
            q, k, v = (part.split(lengths, dim=2) for part in block.project(tokens, rotation))
            sources = (VOLUME, SURFACE) if index % 2 else DOMAINS
            attended = [
                attend_anchors(d, q[d], k[source], v[source], anchors[source])
                for d, source in enumerate(sources)
            ]
            tokens = block.finish(tokens, torch.cat(attended, dim=2))

        fields = []
        for d, branch in enumerate(tokens.split(lengths, dim=1)):
            rotation = self.rope(points[d])
            for block in _blocks(self.decoders[d]):
                q, k, v = block.project(branch, rotation)
                branch = block.finish(branch, attend_anchors(d, q, k, v, anchors[d]))
            fields.append(self.heads[d](branch))
        return fields, cache

    def prime(
        self, geometry: Tensor, supernodes: Tensor, surface_anchors: Tensor, volume_anchors: Tensor
    ) -> AnchorCache:
        points = [surface_anchors, volume_anchors]
        _, cache = self.run(geometry, supernodes, points, [part.shape[1] for part in points])
        # Copies, because a view would keep the whole fused projection alive.
        surface, volume = ([_compact(pair) for pair in pairs] for pairs in cache.domains)
        return AnchorCache(_compact(cache.geometry), (surface, volume))

    def query(
        self, cache: AnchorCache, surface_queries: Tensor, volume_queries: Tensor
    ) -> tuple[Tensor, Tensor]:
        fields = []
        for d, points in enumerate((surface_queries, volume_queries)):
            rotation: Rotation = self.rope(points)
            tokens = self.perceiver(self._embed(d, points), rotation, cache.geometry)
            blocks = _blocks(self.physics) + _blocks(self.decoders[d])
            for block, context in zip(blocks, cache.domains[d], strict=True):
                tokens = block(tokens, rotation, context)
            fields.append(self.heads[d](tokens))
        return fields[SURFACE], fields[VOLUME]

    def _embed(self, domain: int, points: Tensor) -> Tensor:
        return self.embeddings[domain](self.waves.features(points))

    def _encode_geometry(self, geometry: Tensor, supernodes: Tensor) -> KeysValues:
        rotation = self.rope(supernodes)
        tokens = self.pooling(geometry, supernodes)
        attended = attend(*self.geometry_block.project(tokens, rotation))
        return self.perceiver.project_kv(self.geometry_block.finish(tokens, attended), rotation)


def _blocks(stack: nn.Module) -> list[Block]:
    return [block for block in stack.children() if isinstance(block, Block)]


def _compact(pair: KeysValues) -> KeysValues:
    return pair[0].contiguous(), pair[1].contiguous()
