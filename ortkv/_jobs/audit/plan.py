"""How one attempt at a job is run, and the sessions that run it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ortkv._api.bundle import Bundle
from ortkv._api.session import Session
from ortkv._precision import Choice, carried, convert
from ortkv._runtime.cache import Cache
from ortkv._runtime.parts import by_part


@dataclass(frozen=True)
class Plan:
    """Plain JSON, for the journal."""

    keep: float | None = None
    precisions: Choice = field(default_factory=dict)
    why_exact: str | None = None
    attempt: int = 1
    dealt: int = 0
    """`Sampler.dealt` after planning, where the audit goes on."""


class Sessions:
    """A bundle's exact session, and those of its copies in other precisions."""

    def __init__(self, bundle: Bundle, options: Mapping[str, Any]) -> None:
        self._bundle, self._options = bundle, options
        self.exact = Session(by_part(bundle), **options)
        self._latest = "{}", self.exact

    def converted(self, precisions: Choice, cache: Cache) -> tuple[Session, Cache]:
        """A session in those precisions, and the exact session's `cache` as one of its own."""
        if not precisions:
            return self.exact, cache
        if (key := json.dumps(precisions, sort_keys=True)) != self._latest[0]:
            self._latest = key, Session(by_part(convert(self._bundle, precisions)), **self._options)
        return self._latest[1], carried(cache, self._latest[1])
