"""What an output file says about itself when it is lossy. docs/files.md lists the keys."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from ortkv._bundle.compared import comparisons
from ortkv._compression.settings import describe
from ortkv_format.manifest import Manifest

KEY, FILE = "ortkv", "lossy.json"


@dataclass(frozen=True)
class Note:
    compression: dict[str, Any] | None = None
    precision: str | None = None
    max_error: float | None = None
    errors: dict[str, float] | None = None
    bounds: dict[str, float] | None = None
    measured_on: str | None = None

    @classmethod
    def of(cls, manifest: Manifest, compression: dict[str, Any] | None) -> Self | None:
        """For a bundle with a cache that has this `Cache.compression`. None if both are exact."""
        if not compression and not manifest.precision:
            return None
        note = cls(compression, manifest.precision)
        measured = [c["measured"] for c in comparisons(manifest).values() if c.get("measured")]
        if compression or not measured:  # The bundle's own errors would leave out the cache's.
            return note
        where = f"{measured[-1]['inputs']} of the bundle's check, not on these rows"
        return replace(note, errors=measured[-1]["errors"], measured_on=where)

    @property
    def setting(self) -> str:
        """In words, such as "Compression(keep=0.1) and arithmetic down to int8"."""
        cache = self.compression and describe(self.compression)
        arithmetic = self.precision and f"arithmetic down to {self.precision}"
        return " and ".join(filter(None, (cache or None, arithmetic)))

    def text(self, limit: int | None = None) -> str:
        """JSON in ASCII. If that is longer than `limit`, it names only the worst output."""
        text = json.dumps({"lossy": True, **asdict(self)})
        if limit is None or len(text) <= limit:
            return text
        return replace(self, errors=_worst(self.errors), bounds=_worst(self.bounds)).text()


def _worst(errors: dict[str, float] | None) -> dict[str, float] | None:
    return errors and dict([max(errors.items(), key=lambda item: item[1] or 0)])
