"""A bundle's graphs as ONNX Runtime sessions, each opened when it is first needed."""

from typing import Any

import onnxruntime as ort

from ortkv._bundle.folder import BundleFolder
from ortkv._runtime.ort.arrays import ELEMENT_TYPES
from ortkv._runtime.ort.device import HOST, Accelerator, Host
from ortkv._runtime.ort.options import Opener
from ortkv._runtime.ort.providers import CPU
from ortkv_format.locks import Lock

# A memory pattern saves a quarter of the time where nodes are tiny. Elsewhere it only doubles the
# arena, and one is kept for every combination of shapes.
_PATTERN_PAYS_BELOW = 1 << 20


class LoadedGraph:
    """An ONNX Runtime session, with what a binding must know of it."""

    def __init__(self, name: str, session: ort.InferenceSession) -> None:
        self.name, self.session = name, session
        inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
        self.inputs = {value.name for value in inputs}
        self.required = {value.name for value in session.get_inputs()}
        types = [value.type for value in (*inputs, *session.get_outputs())]
        self.bindable = all(t.startswith("tensor(") and t != "tensor(string)" for t in types)
        self.on_host = session.get_providers() == [CPU]

    def can_sink(self, output: str) -> bool:
        """ONNX Runtime leaves a bound buffer unwritten if the output is also an input."""
        return self.bindable and output not in self.inputs


class Engine:
    file_order = True
    """False lets ONNX Runtime sort the nodes itself, for tools that compare the two orders."""

    def __init__(self, bundle: BundleFolder, opener: Opener) -> None:
        self.bundle, self.opener = bundle, opener
        self.graphs: dict[str, LoadedGraph] = {}
        self._lock = Lock()
        self.device = self._choose_device()

    def graph(self, name: str) -> LoadedGraph:
        if name not in self.graphs:
            with self._lock:
                if name not in self.graphs:
                    self.graphs[name] = self._open(name)
        return self.graphs[name]

    def _open(self, name: str) -> LoadedGraph:
        attributes: dict[str, Any] = {}
        if self.file_order:
            attributes["execution_order"] = ort.ExecutionOrder.PRIORITY_BASED
        if name != "query" or self.bundle.nbytes > _PATTERN_PAYS_BELOW:
            attributes["enable_mem_pattern"] = False
        if name != "query":
            attributes["profile_file_prefix"] = f"{self.opener.options.profile_file_prefix}_{name}"
            attributes["optimized_model_filepath"] = ""
        bundle, opener = self.bundle, self.opener
        bundle.secure_files()
        if name in bundle.manifest.graphs or opener.borrows:
            session = opener.open(bundle.graph_path(name), **attributes)
        else:  # From memory, since a file would need a copy of the weights beside it.
            session = opener.open(bundle.derived_graph(name), bundle.folder, **attributes)
        bundle.check_files()  # Another bundle may have been swapped in meanwhile.
        return LoadedGraph(name, session)

    def _choose_device(self) -> Host:
        if all(name == CPU for name, _ in self.opener.providers):
            return HOST
        # Opening a graph now makes an unusable provider fail here, and not at the first call.
        scatter = self.opener.open_scratch()
        manifest = self.bundle.manifest
        dtypes = {e.dtype for es in (manifest.inputs, manifest.cache, manifest.outputs) for e in es}
        if not self.opener.cuda or not dtypes <= ELEMENT_TYPES.keys():
            return HOST
        return Accelerator("cuda", int(self.opener.providers[0][1].get("device_id", 0)), scatter)
