"""Our AB-UPT and its hand-written cache. A file for `--peer` has the same `build`."""

from __future__ import annotations

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from ortkv_models.abupt import AnchorCache
from ortkv_models.built_in import abupt_recipe, random_abupt
from ortkv_models.export import export


def build(anchors: int, queries: int) -> SimpleNamespace:
    """A model with this many points in each domain.

    `anchors` and `queries` hold the feeds by name. `prime(*anchors)` gives a list of tensors, and
    `query(*queries, *those)` the outputs. `export(path)` writes the graph that has no cache.
    """
    model, rng = random_abupt().requires_grad_(False), np.random.default_rng(0)

    def points(**counts: int) -> dict[str, np.ndarray]:
        return {name: rng.random((1, n, 3), np.float32) for name, n in counts.items()}

    def prime(*inputs: torch.Tensor) -> list[torch.Tensor]:
        cache = model.prime(*inputs)
        return [x for pair in (cache.geometry, *cache.domains[0], *cache.domains[1]) for x in pair]

    def query(surface: torch.Tensor, volume: torch.Tensor, *cache: torch.Tensor) -> object:
        geometry, *pairs = zip(cache[::2], cache[1::2], strict=True)
        half = len(pairs) // 2
        return model.query(AnchorCache(geometry, (pairs[:half], pairs[half:])), surface, volume)

    def export_plain(path: Path) -> None:
        export(abupt_recipe(model), path)

    return SimpleNamespace(
        module=model,
        anchors=points(
            geometry=4 * anchors,
            supernodes=anchors,
            surface_anchors=anchors,
            volume_anchors=anchors,
        ),
        queries=points(surface_queries=queries, volume_queries=queries),
        prime=prime,
        query=query,
        export=export_plain,
    )
