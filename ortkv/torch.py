"""For PyTorch code: a bundle as a `torch.nn.Module`, and neighbour searches that export."""

import os
from typing import Any

from ortkv._api.bundle import Bundle
from ortkv._api.dropin.session import InferenceSession
from ortkv._api.session import Session
from ortkv._errors import Error, listing

try:
    import torch
except ImportError as error:
    raise ImportError(
        'ortkv.torch needs PyTorch. In a clone of ortkv, run: pip install ".[export]"'
    ) from error

from ortkv_models.neighbours import first_within, knn, nearest, radius, take

__all__ = ["CachedModule", "first_within", "knn", "nearest", "radius", "take"]


class CachedModule(torch.nn.Module):
    """Takes the original's inputs, in order or by name, and reuses the cache of recent anchors.

    It returns one tensor, or a tuple of them, or with `as_dict` a dict by output name. Given a
    bundle or its folder, it runs on the device of its inputs, and `options` go to `ortkv.Session`.
    No gradients flow through it.
    """

    def __init__(
        self,
        source: Session | InferenceSession | Bundle | str | os.PathLike[str],
        *,
        as_dict: bool = False,
        anchors: int | None = None,
        chunk: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._source = Bundle.load(source) if isinstance(source, str | os.PathLike) else source
        if options and not isinstance(self._source, Bundle):
            raise Error(f"{listing(options)} cannot be set on a session that is already open.")
        self._as_dict, self._anchors, self._chunk, self._options = as_dict, anchors, chunk, options
        self._sessions: dict[int | None, Session] = {}
        if isinstance(self._source, InferenceSession):
            self._inputs = [value.name for value in self._source.get_inputs()]
            self._outputs = [value.name for value in self._source.get_outputs()]
        elif isinstance(self._source, Session | Bundle):
            manifest = self._source.manifest
            self._inputs = [entry.name for entry in manifest.inputs if not entry.optional]
            self._outputs = [entry.name for entry in manifest.outputs]
        else:
            raise Error(f"Expected a session, a bundle or its folder, not {type(source).__name__}.")
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        feeds = dict(zip(self._inputs, args, strict=False))
        if len(args) > len(feeds) or feeds.keys() & kwargs.keys():
            raise Error(
                f"Give each of the inputs {listing(self._inputs)} once, in order or by name."
            )
        feeds |= {name: value for name, value in kwargs.items() if value is not None}
        gpu = next((v.device.index for v in feeds.values() if getattr(v, "is_cuda", False)), None)
        results = self.session(gpu).run(None, feeds, anchors=self._anchors, chunk=self._chunk)
        results = [torch.as_tensor(r) if hasattr(r, "__dlpack__") else r for r in results]
        if self._as_dict:
            return dict(zip(self._outputs, results, strict=True))
        return results[0] if len(results) == 1 else tuple(results)

    def session(self, gpu: int | None = None) -> Session | InferenceSession:
        """The session for inputs on that GPU, or on the CPU."""
        if not isinstance(self._source, Bundle):
            return self._source
        if gpu not in self._sessions:
            providers = "cpu" if gpu is None else [("cuda", {"device_id": gpu})]
            options: dict[str, Any] = {"providers": providers, **self._options}
            self._sessions[gpu] = Session(self._source, **options)
        return self._sessions[gpu]
