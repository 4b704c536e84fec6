"""Exact potential flow around a tilted ellipsoid in a unit stream along +x. Needs only numpy."""

from dataclasses import dataclass

import numpy as np

EXTENT = 2.2
"""The fluid is sampled out to this distance from the origin along each axis."""


@dataclass(frozen=True)
class Body:
    """An ellipsoid at the origin, turned nose-up about z by `pitch` degrees."""

    semi_axes: tuple[float, float, float] = (0.95, 0.4, 0.55)
    pitch: float = 20.0

    @classmethod
    def random(cls, rng: np.random.Generator) -> "Body":
        """A body from the range that the shipped model was trained on."""
        a, b, c = rng.uniform((0.6, 0.3, 0.35), (1.1, 0.6, 0.7)).tolist()
        return cls((a, b, c), float(rng.uniform(-30, 30)))

    @property
    def frame(self) -> np.ndarray:
        """The body's axes as rows, in world coordinates."""
        cos, sin = np.cos(np.radians(self.pitch)), np.sin(np.radians(self.pitch))
        return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])

    def contains(self, points: np.ndarray) -> np.ndarray:
        return np.square(points @ self.frame.T / self.semi_axes).sum(-1) < 1

    def surface_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self._shell_points(np.zeros(count), rng)

    def volume_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Points in the fluid, denser near the wall as a CFD mesh's are."""
        points = self._shell_points(rng.exponential(0.3, count), rng)
        far = rng.uniform(-EXTENT, EXTENT, (count, 3)).astype(np.float32)
        far[:, 2] *= rng.random(count)
        use_far = (rng.random(count) < 0.3) & ~self.contains(far)
        return np.where(use_far[:, None], far, points)

    def velocity(self, points: np.ndarray) -> np.ndarray:
        """The velocity at points `[..., 3]` on or outside the body."""
        local = points.astype(np.float64) @ self.frame.T
        squares = np.square(self.semi_axes, dtype=np.float64)
        size = np.prod(self.semi_axes)
        stream = self.frame[:, 0]
        # The disturbance potential is sum_i strength_i * x_i * integral_i(confocal ellipsoid).
        strength = stream * size / (2 - size * _ellipsoid_integrals(squares))
        confocal = _confocal_squares(local, squares)
        normal = local / confocal
        flux = (normal @ strength) / (np.square(normal).sum(-1) * np.sqrt(confocal.prod(-1)))
        velocity = stream + strength * _ellipsoid_integrals(confocal) - 2 * flux[..., None] * normal
        return (velocity @ self.frame).astype(np.float32)

    def pressure(self, points: np.ndarray) -> np.ndarray:
        """Bernoulli's pressure coefficient, `[..., 1]`."""
        return 1 - np.square(self.velocity(points)).sum(-1, keepdims=True)

    def _shell_points(self, gap: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        direction = rng.standard_normal((len(gap), 3))
        direction /= np.linalg.norm(direction, axis=-1, keepdims=True)
        return (direction * (gap[:, None] + self.semi_axes) @ self.frame).astype(np.float32)


def sample_feeds(
    body: Body,
    *,
    anchors: int = 1024,
    queries: int = 1024,
    geometry: int = 1024,
    supernodes: int = 256,
    seed: int | np.random.Generator = 0,
) -> dict[str, np.ndarray]:
    """All of the model's inputs, each `[1, points, 3]`. Anchors and queries count per domain."""
    rng = np.random.default_rng(seed)
    feeds = {
        "geometry": body.surface_points(geometry, rng),
        "supernodes": body.surface_points(supernodes, rng),
        "surface_anchors": body.surface_points(anchors, rng),
        "volume_anchors": body.volume_points(anchors, rng),
        "surface_queries": body.surface_points(queries, rng),
        "volume_queries": body.volume_points(queries, rng),
    }
    return {name: points[None] for name, points in feeds.items()}


def _confocal_squares(local: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """The squared semi-axes of the confocal ellipsoid through each point, by Newton's method."""
    squared = np.square(local)
    shift = np.maximum(squared.sum(-1, keepdims=True) - squares.max(), 0)
    for _ in range(10):
        terms = squared / (squares + shift)
        slope = (terms / (squares + shift)).sum(-1, keepdims=True)
        step = (terms.sum(-1, keepdims=True) - 1) / np.maximum(slope, 1e-30)
        shift = np.maximum(shift + step, 0)
    return squares + shift


def _ellipsoid_integrals(squares: np.ndarray) -> np.ndarray:
    """For each i, the integral over s > 0 of 1 / ((q_i + s) sqrt((q_0 + s)(q_1 + s)(q_2 + s))).

    That is 2/3 of Carlson's R_D, computed by his duplication theorem.
    """
    total, weight = np.zeros_like(squares), 1.0
    for _ in range(7):
        roots = np.sqrt(squares)
        shift = (roots * np.roll(roots, 1, -1)).sum(-1, keepdims=True)
        total += 2 * weight / (roots * (squares + shift))
        squares, weight = (squares + shift) / 4, weight / 4
    mean = (squares.sum(-1, keepdims=True) + 2 * squares) / 5
    return total + 2 / 3 * weight * mean**-1.5
