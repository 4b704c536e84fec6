"""`ortkv.Session`: the exact session, with lossy compression added."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from ortkv._api.bundle import Bundle
from ortkv._errors import Error
from ortkv._runtime.cache import Cache
from ortkv._runtime.feeds import Feeds
from ortkv._runtime.session import ExactSession

if TYPE_CHECKING:
    from ortkv._compression.compressor import Compressor
    from ortkv._compression.sample import Sample
    from ortkv._compression.settings import Compression


class Session(ExactSession):
    """Runs a bundle, or the folder of one. Any number of threads and caches may share it.

    `providers`, `provider_options` and `sess_options` are as in ONNX Runtime, and "cpu", "cuda"
    and "webgpu" are short for their providers. `recent_bytes` bounds the caches of `run`.
    """

    bundle: Bundle
    _bundle_class = Bundle

    def prime(
        self,
        feeds: Feeds | None = None,
        compress: Compression | Literal["stored"] | None = None,
        *,
        sample: Feeds | None = None,
    ) -> Cache:
        """Compute the cache of these anchors. It keeps no reference to their arrays.

        `compress` is lossy. It shrinks the cache as `compress()` does, and again as it grows.
        """
        if compress is not None:
            setting = self._compressor.checked(compress)
            return self._compressor.compress(super().prime(feeds), setting, sample, standing=True)
        if sample is not None:
            raise Error("`sample` guides compression. Pass `compress` too, or leave it out.")
        return super().prime(feeds)

    def compress(
        self,
        cache: Cache,
        setting: Compression | Literal["stored"],
        *,
        sample: Feeds | Sample | None = None,
    ) -> Cache:
        """A smaller, lossy copy of a cache. `sample` holds queries like those to come.

        A set of keys is fitted to them. A few thousand random rows are enough.
        """
        self._check_cache(cache)
        setting = self._compressor.checked(setting)
        return self._compressor.compress(cache, setting, sample, standing=False)

    def _step(self, cache: Cache, feeds: Feeds, last: bool) -> dict[str, Any]:
        if cache.compression and cache.compression.get("standing"):
            return self._compressor.step(cache, feeds, last)
        return self._plan.step(cache, feeds, "query", last=last)

    @cached_property
    def _compressor(self) -> Compressor:
        from ortkv._compression.compressor import Compressor

        return Compressor(self._engine, self._plan)
