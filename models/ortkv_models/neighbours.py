"""Neighbour searches that export, in the forms that the compiler lowers to a spatial index."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_PAIRS_AT_ONCE = 2**20
_BETWEEN_SAMPLES = 1e15  # Further than any two points, and its square still fits a float32.


def nearest(
    points: Tensor, queries: Tensor, k: int, radius: float | None = None
) -> tuple[Tensor, Tensor]:
    """The `k` points nearest to each query, nearest first. Ties go to the lower index.

    Takes `[..., N, D]` and `[..., Q, D]`. Returns `indices` and `found`, both `[..., Q, k]`.
    Where points run out, or lie further than `radius`, `found` is false and the index is 0.
    """

    def choose(distances: Tensor) -> tuple[Tensor, Tensor]:
        least, indices = _smallest(distances, k)
        return indices, least < math.inf if radius is None else least <= _squared(radius)

    return _search(points, queries, k, choose)


def first_within(
    points: Tensor,
    queries: Tensor,
    k: int,
    radius: float,
    *,
    inclusive: bool = True,
    cell: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The first `k` points within `radius` of each query, in the order of their indices.

    Shapes and results are those of `nearest`. `inclusive` counts a point at exactly `radius`.
    With `cell`, the order is that of Warp's hash grid of that width: by z, y and x, then by index.
    """

    def choose(distances: Tensor) -> tuple[Tensor, Tensor]:
        count, limit = distances.shape[-1], _squared(radius)
        inside = distances <= limit if inclusive else distances < limit
        order = torch.where(inside, torch.arange(count, device=distances.device), count)
        indices = order.topk(k, largest=False).values
        return indices, indices < count

    if cell is None:
        return _search(points, queries, k, choose)
    order = _by_cell(_floats(points), cell)
    places, found = _search(take(points, order[..., None]).squeeze(-2), queries, k, choose)
    return torch.where(found, take(order[..., None], places).squeeze(-1), 0), found


def take(rows: Tensor, indices: Tensor) -> Tensor:
    """The rows `[..., N, C]` that a search's `[..., Q, k]` indices name, as `[..., Q, k, C]`."""
    if rows.ndim == 2:
        return rows[indices]
    batch = indices.shape[:-2]
    flat = indices.flatten(-2)[..., None].expand(*batch, -1, rows.shape[-1])
    taken = rows.expand(*batch, -1, -1).gather(-2, flat)
    return taken.reshape(*indices.shape, rows.shape[-1])


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    *,
    inclusive: bool = False,
) -> Tensor:
    """`first_within` with the arguments of `torch_cluster.radius`, and its result on a GPU.

    Returns `[2, edges]`: each edge's row of `y`, then its row of `x`.
    """
    x, y = _apart(x, y, batch_x, batch_y, 2 * r + 1)
    return _edges(*first_within(x, y, max_num_neighbors, r, inclusive=inclusive))


def knn(
    x: Tensor, y: Tensor, k: int, batch_x: Tensor | None = None, batch_y: Tensor | None = None
) -> Tensor:
    """`nearest` with the arguments of `torch_cluster.knn`. Returns edges, as `radius` does."""
    x, y = _apart(x, y, batch_x, batch_y, _BETWEEN_SAMPLES)
    return _edges(*nearest(x, y, k, None if batch_x is None else _BETWEEN_SAMPLES / 2))


def _search(
    points: Tensor, queries: Tensor, k: int, choose: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    if min(points.ndim, queries.ndim) < 2 or (
        not _is_traced() and points.shape[-1] != queries.shape[-1]
    ):
        raise ValueError(
            "Expected points [..., N, D] and queries [..., Q, D], "
            f"not {list(points.shape)} and {list(queries.shape)}."
        )
    if k < 1:
        raise ValueError(f"The number of neighbours must be at least 1, not {k}.")
    points, queries = _at_least(_floats(points), k), _floats(queries)

    def block(rows: Tensor) -> tuple[Tensor, Tensor]:
        indices, found = choose((rows[..., :, None, :] - points[..., None, :, :]).square().sum(-1))
        return torch.where(found, indices, 0), found

    if _is_traced():
        return block(queries)
    batch = torch.broadcast_shapes(points.shape[:-2], queries.shape[:-2])
    # Results go into place at once: small tensors kept between large ones fragment the heap.
    indices = queries.new_empty((*batch, queries.shape[-2], k), dtype=torch.int64)
    found = torch.empty_like(indices, dtype=torch.bool)
    step = max(1, _PAIRS_AT_ONCE // max(1, math.prod(batch) * points.shape[-2]))
    for start in range(0, queries.shape[-2], step):
        rows = (..., slice(start, start + step), slice(None))
        indices[rows], found[rows] = block(queries[rows])
    return indices, found


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _floats(positions: Tensor) -> Tensor:
    """Squared distances in 16 bits would overflow, and tie where the points do not."""
    return positions.detach() if positions.dtype == torch.float64 else positions.detach().float()


def _squared(radius: float) -> float:
    if not radius >= 0:
        raise ValueError(f"The radius must be 0 or more, not {radius}.")
    return min(radius * radius, torch.finfo(torch.float32).max)  # Padding stays outside.


def _at_least(points: Tensor, k: int) -> Tensor:
    """Pad to `k` rows with points at infinity, since TopK refuses a shorter axis."""
    short = k - points.shape[-2]  # TorchScript traces a length as a tensor.
    missing = short.clamp(min=0) if isinstance(short, Tensor) else torch.sym_max(short, 0)
    far = points.new_full((*points.shape[:-2], missing, points.shape[-1]), math.inf)
    return torch.cat([points, far], dim=-2)


def _smallest(distances: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk` with ONNX's order for ties. PyTorch's own is unspecified."""
    least, indices = distances.topk(k, largest=False)
    if not _is_traced():
        tied = (least.diff() == 0).any(-1) | ((distances <= least[..., -1:]).sum(-1) > k)
        indices[tied] = distances[tied].argsort(stable=True)[..., :k]
    return least, indices


def _by_cell(points: Tensor, width: float) -> Tensor:
    """The indices of the points, sorted by their cell's last coordinate first."""
    if not width > 0:
        raise ValueError(f"The width of a cell must be more than 0, not {width}.")
    # Warp multiplies by a float32 reciprocal, which decides the points on a cell's face.
    cells = (points * float(1 / np.float32(width))).floor().double()
    cells = cells - cells.amin(-2, keepdim=True)
    spans = cells.amax(-2, keepdim=True) + 1
    keys = torch.zeros_like(cells[..., 0])
    for axis in reversed(range(points.shape[-1])):
        keys = keys * spans[..., axis] + cells[..., axis]
    return keys.argsort() if _is_traced() else keys.argsort(stable=True)  # ONNX's sort is stable.


def _apart(
    x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None, gap: float
) -> tuple[Tensor, Tensor]:
    """Give each sample of a batch its own place on one more axis, so that none meets another."""
    x, y = (_floats(rows[:, None] if rows.ndim == 1 else rows) for rows in (x, y))
    if x.ndim != 2 or y.ndim != 2:
        raise ValueError(f"Expected x [N, D] and y [Q, D], not {[*x.shape]} and {[*y.shape]}.")
    if batch_x is None and batch_y is None:
        return x, y
    if batch_x is None or batch_y is None:
        raise ValueError("Give both batch_x and batch_y, or neither.")
    return (
        torch.cat([x, batch_x[:, None].to(x.dtype) * gap], dim=1),
        torch.cat([y, batch_y[:, None].to(y.dtype) * gap], dim=1),
    )


def _edges(indices: Tensor, found: Tensor) -> Tensor:
    rows, columns = found.nonzero().unbind(1)
    return torch.stack([rows, indices[rows, columns]])
