"""Integrates pressure and shear over a surface. docs/sweeps.md states the conventions."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ortkv._errors import Error, listing, suggestion
from ortkv._jobs.files.outputs import Result

Vector = tuple[float, float, float]
Integrals = dict[str, list[float]]
"""Over the surface: `pressure` times the normal, `shear`, the `normal`, and the `area`."""


@dataclass(frozen=True)
class Field:
    """An output, or some of its columns: `y`, `y[0]` or `y[1:4]`."""

    option: str
    output: str
    columns: tuple[int | None, int | None] = (None, None)

    @classmethod
    def parse(cls, option: str, text: str, outputs: Sequence[str]) -> Self:
        if text in outputs:
            return cls(option, text)
        match = re.fullmatch(r"(.+)\[(?:(\d+)|(\d*):(\d*))\]", text)
        if not match or match[1] not in outputs:
            name = match[1] if match else text
            raise Error(
                f"{option}: there is no output {name!r}.{suggestion(name, outputs)} Name one of "
                f"{listing(outputs)}, or columns of one as NAME[0] or NAME[1:4]."
            )
        if match[2]:
            return cls(option, match[1], (int(match[2]), int(match[2]) + 1))
        start, stop = (int(end) if end else None for end in match.group(3, 4))
        return cls(option, match[1], (start, stop))

    def on_surface(self, results: Sequence[Result]) -> list[Result]:
        named = (result for result in results if result.name == self.output)
        return [r for r in named if r.location and r.location.mesh.dimension == 2]

    def values(self, result: Result, rows: int, width: int) -> np.ndarray:
        table = result.as_table().reshape(rows, -1)
        chosen = table[:, slice(*self.columns)]
        if chosen.shape[1] != width:
            raise Error(
                f"{self.option} takes {width} of the {table.shape[1]} columns of {self.output!r}, "
                f"not {chosen.shape[1]}. Choose them as NAME[0] or NAME[1:4]."
            )
        return chosen.astype(np.float64)


def integrate(results: Sequence[Result], pressure: Field | None, shear: Field | None) -> Integrals:
    totals: dict[str, np.ndarray] = {}

    def add(key: str, value: np.ndarray) -> None:
        totals[key] = totals.get(key, 0) + np.atleast_1d(value)

    for field in filter(None, (pressure, shear)):
        if not (found := field.on_surface(results)):
            raise Error(
                f"{field.option}: {field.output!r} does not lie on a surface. Give its queries as "
                "NAME=SURFACE:cells, with no --draw."
            )
        for result in found:
            assert result.location is not None
            geometry, on_cells = result.location.mesh.geometry, result.location.on_cells
            areas = geometry.sizes(on_cells)
            if field is pressure:
                vectors = geometry.area_vectors(on_cells)
                add("pressure", (field.values(result, len(areas), 1) * vectors).sum(0))
                add("normal", vectors.sum(0))
            else:
                add("shear", (field.values(result, len(areas), 3) * areas[:, None]).sum(0))
            if field is (pressure or shear):
                add("area", areas.sum())
    return {key: total.tolist() for key, total in totals.items()}


@dataclass(frozen=True)
class Reference:
    """What turns integrals into forces and coefficients. None of it changes a case's fields."""

    speed: float | None
    density: float | None
    area: float | None
    ambient: float
    stresses: str
    shear_on: str
    drag_direction: Vector
    lift_direction: Vector

    def __post_init__(self) -> None:
        given = {"--speed": self.speed, "--density": self.density, "--area": self.area}
        missing = [option for option, value in given.items() if value is None]
        if missing and (len(missing) < len(given) or self.stresses != "physical"):
            raise Error(f"Give {' and '.join(missing)} too: the reference values go together.")
        for option, value in given.items():
            if value is not None and not 0 < value < math.inf:
                raise Error(f"{option} must be a number above 0, not {value}.")
        if not math.isfinite(self.ambient):
            raise Error(f"--ambient must be a number, not {self.ambient}.")
        if abs(np.dot(self.drag_direction, self.lift_direction)) > 1e-2:
            raise Error("Lift is at right angles to drag. Give a --lift-direction that is.")

    def columns(self, integrals: Integrals) -> dict[str, float]:
        density, dynamic = self.density or 1, (self.density or 1) * (self.speed or 1) ** 2 / 2
        scale = {"physical": 1, "kinematic": density, "coefficient": dynamic}[self.stresses]
        parts = {}
        if "pressure" in integrals:
            gauge = np.array(integrals["pressure"]) - self.ambient * np.array(integrals["normal"])
            parts["_pressure"] = -scale * gauge
        if "shear" in integrals:
            sign = 1 if self.shear_on == "body" else -1
            parts["_shear"] = sign * scale * np.array(integrals["shear"])
        forces = {"": np.sum(list(parts.values()), 0), **parts}
        along = {"drag": self.drag_direction, "lift": self.lift_direction}
        columns = {}
        if self.area:
            for part, force in forces.items():
                for name, direction in along.items():
                    columns[f"c{name[0]}{part}"] = force @ direction / (dynamic * self.area)
        columns |= {name: forces[""] @ direction for name, direction in along.items()}
        for part, force in forces.items():
            columns |= {f"f{axis}{part}": value for axis, value in zip("xyz", force, strict=True)}
        columns["surface_area"] = integrals["area"][0]
        return {name: float(value) for name, value in columns.items()}
