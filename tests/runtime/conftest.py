import pytest

from ortkv._runtime.ort import dlpack, engine
from ortkv._runtime.ort.accelerator import Accelerator


@pytest.fixture(autouse=True)
def private_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTKV_CACHE_DIR", str(tmp_path / "user-cache"))


@pytest.fixture(params=["host", "accelerator"])
def placement(request, monkeypatch):
    """Runs a test twice. The second time, the code for a GPU works on the CPU's memory."""
    if request.param == "accelerator":
        monkeypatch.setattr(
            engine.Engine,
            "_choose_device",
            lambda self: Accelerator(self.opener, "cpu", 0),
        )
        monkeypatch.setattr(dlpack, "_HOST_MEMORY", set())
        opened = engine.Engine._open

        def open_as_if_off_host(self, name):
            graph = opened(self, name)
            graph.on_host = False
            return graph

        monkeypatch.setattr(engine.Engine, "_open", open_as_if_off_host)
    return request.param
