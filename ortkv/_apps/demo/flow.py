"""The shipped flow model, inputs for it and the exact solution to judge it by."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ortkv_models.potential_flow import Body, sample_feeds

__all__ = ["MODEL", "QUERIES", "Body", "Plane", "exact_outputs", "relative_l2", "sample_feeds"]

MODEL = Path(__file__).with_name("flow.onnx")
QUERIES = ["surface_queries", "volume_queries"]


@dataclass(frozen=True)
class Plane:
    """A grid on the plane z = 0, `columns` wide, with its top row first."""

    body: Body
    columns: int = 480
    half_width = 2.0
    half_height = 1.4

    @cached_property
    def grid(self) -> np.ndarray:
        rows = round(self.columns * self.half_height / self.half_width)
        x, y = np.meshgrid(
            np.linspace(-self.half_width, self.half_width, self.columns),
            np.linspace(self.half_height, -self.half_height, rows),
        )
        return np.stack([x, y, np.zeros_like(x)], axis=-1).astype(np.float32)

    @cached_property
    def fluid(self) -> np.ndarray:
        return ~self.body.contains(self.grid)

    @property
    def points(self) -> np.ndarray:
        """The grid's points outside the body, `[1, points, 3]`: a feed for `volume_queries`."""
        return self.grid[self.fluid][None]

    def on_grid(self, values: np.ndarray) -> np.ndarray:
        """Values at `points` as `[rows, columns, fields]`, with zeros inside the body."""
        field = np.zeros((*self.fluid.shape, values.shape[-1]), dtype=np.float32)
        field[self.fluid] = values[0]
        return field


def exact_outputs(body: Body, feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """What the model would return for `feeds` if it were perfect."""
    return {
        "pressure": body.pressure(feeds["surface_queries"]),
        "velocity": body.velocity(feeds["volume_queries"]),
    }


def relative_l2(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
