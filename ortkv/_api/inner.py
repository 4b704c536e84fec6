"""What the drop-in, jobs and tuning need of a session, and its users do not."""

import onnxruntime as ort

from ortkv._api.session import Session


class InnerSession(Session):
    def check_chunk(self, chunk: int) -> None:
        """Raise as `query` would, but before there is a cache."""
        self._check_chunk(chunk)

    def graph(self, name: str) -> ort.InferenceSession:
        """ONNX Runtime's session for one of the bundle's graphs, opened now if need be."""
        return self._engine.graph(name).session

    def open_graphs(self) -> list[str]:
        return list(self._engine.graphs)
