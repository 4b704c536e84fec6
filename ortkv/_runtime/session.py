"""`ortkv.Session`: prime once, then query."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnxruntime as ort

from ortkv._bundle import Bundle
from ortkv._manifest import Manifest
from ortkv._runtime.cache import Cache

Feeds = Mapping[str, Any]


class Session:
    """Runs a bundle. `providers` is as in ONNX Runtime, or "cpu" or "cuda"."""

    bundle: Bundle
    manifest: Manifest
    hits: int
    misses: int
    fallbacks: int
    """Calls of `run` that the uncached graph answered."""

    def __init__(
        self,
        bundle: Bundle | str | os.PathLike[str],
        providers: str | Sequence[Any] | None = None,
        threads: int | None = None,
        *,
        provider_options: Sequence[dict[str, Any]] | None = None,
        sess_options: ort.SessionOptions | None = None,
        custom_ops: Sequence[str | os.PathLike[str]] = (),
        recent_bytes: int = 1 << 30,
    ) -> None:
        raise NotImplementedError

    def get_providers(self) -> list[str]:
        raise NotImplementedError

    def prime(self, feeds: Feeds | None = None) -> Cache:
        raise NotImplementedError

    def query(
        self,
        cache: Cache,
        feeds: Feeds,
        chunk: int | None = None,
        *,
        progress: Callable[[int, int], None] | None = None,
    ) -> dict[str, Any]:
        """`progress(done, total)` is called after each chunk, with rows summed over groups."""
        raise NotImplementedError

    def stream(
        self, cache: Cache, items: Iterable[Feeds], chunk: int | None = None
    ) -> Iterator[dict[str, Any]]:
        raise NotImplementedError

    def step(self, cache: Cache, feeds: Feeds, *, last: bool = False) -> dict[str, Any]:
        raise NotImplementedError

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        run_options: ort.RunOptions | None = None,
        *,
        anchors: int | None = None,
        chunk: int | None = None,
    ) -> list[Any]:
        raise NotImplementedError

    def partition(
        self, feeds: Feeds, anchors: int | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Divide all of the original's inputs into the feeds of `prime` and of `query`."""
        raise NotImplementedError

    def load_cache(self, path: str | os.PathLike[str], anchors: Feeds | None = None) -> Cache:
        """Given `anchors`, refuses a cache that was primed from others."""
        raise NotImplementedError

    @property
    def default_chunk(self) -> int | None:
        """The rows that `chunk=None` runs at a time; None where chunking is not exact."""
        raise NotImplementedError
