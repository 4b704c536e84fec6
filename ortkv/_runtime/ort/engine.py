"""A bundle's graphs as ONNX Runtime sessions, each opened when it is first needed."""

from typing import Any

import onnxruntime as ort

from ortkv._bundle.compared import warn_unless_compared
from ortkv._bundle.folder import EMULATED, BundleFolder
from ortkv._errors import Error
from ortkv._runtime.ort.accelerator import PLUGINS_TURN, device_for
from ortkv._runtime.ort.arrays import ELEMENT_TYPES
from ortkv._runtime.ort.device import HOST, Host
from ortkv._runtime.ort.graph import LoadedGraph
from ortkv._runtime.ort.options import Opener
from ortkv._runtime.ort.providers import CPU, WEBGPU, stepping
from ortkv_format.locks import Lock

# A memory pattern saves a quarter of the time where nodes are tiny. Elsewhere it only doubles the
# arena, and one is kept for every combination of shapes.
_PATTERN_PAYS_BELOW = 1 << 20


class Engine:
    file_order = True
    """False lets ONNX Runtime sort the nodes itself, for tools that compare the two orders."""

    def __init__(self, bundle: BundleFolder, opener: Opener) -> None:
        self.bundle, self.opener = bundle, opener
        self.graphs: dict[str, LoadedGraph] = {}
        self.provider = CPU
        """The first that started."""
        self._lock = Lock()
        if opener.replays and not bundle.manifest.replayable:
            raise Error(
                "The provider option 'enable_cuda_graph' replays the steps of a bundle that was "
                "compiled with target='cuda' and is `replayable`. This one is not. Turn it off."
            )
        with PLUGINS_TURN:
            self.device = self._choose_device()

    def graph(self, name: str) -> LoadedGraph:
        if name not in self.graphs:
            with self._lock:
                if name not in self.graphs:
                    self.graphs[name] = self._open(name)
        return self.graphs[name]

    def _open(self, name: str) -> LoadedGraph:
        attributes: dict[str, Any] = {}
        if self.file_order and name != "whole":  # That one runs as the original would.
            attributes["execution_order"] = ort.ExecutionOrder.PRIORITY_BASED
        if name != "query" or self.bundle.nbytes > _PATTERN_PAYS_BELOW:
            attributes["enable_mem_pattern"] = False
        if name != "query":
            attributes["profile_file_prefix"] = f"{self.opener.options.profile_file_prefix}_{name}"
            attributes["optimized_model_filepath"] = ""
        bundle, opener = self.bundle, self.opener
        grows = any(entry.role == "grow" for entry in bundle.manifest.inputs)
        steps = opener.cuda and grows and name not in ("prime", "whole")
        replays = opener.replays and name == "query"
        if steps:
            attributes["providers"] = stepping(opener.providers, replays=replays)
        bundle.secure_files()
        source = EMULATED + name if self._emulates(name) else name
        if source in bundle.manifest.graphs or opener.borrows:
            session = opener.open(bundle.graph_path(source), **attributes)
        else:  # From memory, since a file would need a copy of the weights beside it.
            session = opener.open(bundle.derived_graph(source), bundle.folder, **attributes)
        bundle.check_files()  # Another bundle may have been swapped in meanwhile.
        return LoadedGraph(name, session, one_stream=steps, replays=replays)

    def _emulates(self, name: str) -> bool:
        """Whether a graph made for a GPU runs on the CPU, which treats 16 bits otherwise."""
        on_cpu = all(provider == CPU for provider, _ in self.opener.providers)
        is_original = name == "whole" and "bfloat16" not in self._dtypes()
        return on_cpu and self.bundle.manifest.target == "cuda" and not is_original

    def _dtypes(self) -> set[str | None]:
        manifest = self.bundle.manifest
        return {e.dtype for es in (manifest.inputs, manifest.cache, manifest.outputs) for e in es}

    def _choose_device(self) -> Host:
        if {name for name, _ in self.opener.providers} == {CPU}:
            return HOST
        # Opening a graph now makes an unusable provider fail here, and not at the first call.
        probe = LoadedGraph("probe", self.opener.open_scratch())
        manifest, provider = self.bundle.manifest, probe.session.get_providers()[0]
        self.provider = provider
        if provider == WEBGPU and manifest.target != "portable":
            _refuse_fused_attention(self.bundle)
        warn_unless_compared(manifest, provider)
        return device_for(self.opener, probe) if self._dtypes() <= ELEMENT_TYPES.keys() else HOST


def _refuse_fused_attention(bundle: BundleFolder) -> None:
    graphs = (name for name, file in bundle.manifest.graphs.items() if file and name != "whole")
    if any(b"MultiHeadAttention" in bundle.graph_path(name).read_bytes() for name in graphs):
        raise Error(
            "The WebGPU provider's MultiHeadAttention gives wrong results for the attention of "
            f"the target {bundle.manifest.target!r}. Compile with target='portable'."
        )
