"""Extensions' neighbour searches, which have no ONNX form, restated in searches that export."""

from collections.abc import Callable

import torch
from torch import Tensor

from ortkv_models import neighbours
from ortkv_models.result import ExportError


def _radius(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    r: float = 1.0,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    ignore_same_index: bool = False,
) -> Tensor:
    batches = _samples(x, ptr_x), _samples(y, ptr_y)
    edges = neighbours.radius(x, y, r, *batches, max_num_neighbors + ignore_same_index)
    if not ignore_same_index:
        return edges
    # One more was sought. It is the point itself, or else the last, which is then one too many.
    edges = edges[:, edges[0] != edges[1]]
    earlier = torch.cat([edges.new_full((max_num_neighbors,), -1), edges[0]])[:-max_num_neighbors]
    return edges[:, edges[0] != earlier]


def _knn(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    k: int = 1,
    cosine: bool = False,
    num_workers: int = 1,
) -> Tensor:
    if cosine:
        x, y = (torch.nn.functional.normalize(rows, dim=1) for rows in (x, y))
    return neighbours.knn(x, y, k, _samples(x, ptr_x), _samples(y, ptr_y))


def _samples(rows: Tensor, starts: Tensor | None) -> Tensor | None:
    """The sample of each row, from the row at which each sample starts."""
    if starts is None:
        return None
    return (torch.arange(rows.shape[0], device=rows.device)[:, None] >= starts[1:]).sum(1)


AS_ON_A_GPU: dict[str, Callable[..., Tensor]] = {
    "torch_cluster::radius": _radius,
    "torch_cluster::knn": _knn,
    "pyg::radius": _radius,
    "pyg::knn": _knn,
}
"""Their CPU kernels follow a k-d tree, so these replace them in PyTorch's reference too."""


def hash_grid_search(
    points: Tensor,
    queries: Tensor,
    radius: float,
    max_points: int | None = None,
    return_dists: bool = False,
    return_points: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """PhysicsNeMo's search on Warp: indices, positions, distances and counts, padded with zeros."""
    if max_points is None:
        raise ExportError("a radius search with no limit has no ONNX form. Give it max_points")
    indices, found = neighbours.first_within(points, queries, max_points, radius, cell=radius / 2)
    positions = neighbours.take(points, indices)
    distances = (positions - queries[..., None, :]).square().sum(-1).sqrt()
    return (
        indices.int(),
        torch.where(found[..., None], positions, 0.0) if return_points else points.new_empty(0),
        torch.where(found, distances, 0.0) if return_dists else points.new_empty(0),
        found.sum(-1).int(),
    )
