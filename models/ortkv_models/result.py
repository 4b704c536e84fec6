"""What an export gives back, or raises. Needs only numpy."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

Exporter = Literal["dynamo", "torchscript"]
Feeds = dict[str, np.ndarray]


class ExportError(Exception):
    """A source could not be loaded or exported."""


class MismatchError(ExportError):
    """A graph was traced, and it fails or differs where PyTorch runs."""


@dataclass(frozen=True)
class Roles:
    """The inputs that change between calls, as `ortkv.optimize` takes them. Empty if unknown."""

    query: list[str] = field(default_factory=list)
    split: dict[str, int] = field(default_factory=dict)
    grow: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Exported:
    path: Path
    roles: Roles
    sample: Feeds
    """Valid values for all of the graph's inputs."""
    exporter: Exporter
    notes: list[str]
    """What the user should be told: a fallback, or something that could not be checked."""


def brief(error: BaseException) -> str:
    """One line for a library's error, which can run to pages."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:300]}"
