import pytest

import ortkv_passes


@pytest.fixture(autouse=True)
def store_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTKV_CACHE_DIR", str(tmp_path / "user-cache"))
    monkeypatch.delenv("ORTKV_STORE_GB", raising=False)
    return tmp_path / "user-cache" / "bundles"


@pytest.fixture
def compilations(monkeypatch):
    calls, real = [], ortkv_passes.compile_model

    def counted(*args, **kwargs):
        calls.append(kwargs)
        return real(*args, **kwargs)

    monkeypatch.setattr(ortkv_passes, "compile_model", counted)
    return calls
