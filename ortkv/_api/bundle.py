"""`ortkv.Bundle`: a bundle's folder, with what compression adds to it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ortkv._bundle.folder import BundleFolder

if TYPE_CHECKING:
    from ortkv._compression.settings import Compression


class Bundle(BundleFolder):
    """Compiled graphs, their weights and a manifest. Made by `ortkv.optimize` or `Bundle.load`."""

    def with_compression(self, setting: Compression) -> Bundle:
        """A copy that stores a lossy setting as compress.onnx, for other runtimes to run."""
        from ortkv._compression.stored import with_compression

        return with_compression(self, setting)
