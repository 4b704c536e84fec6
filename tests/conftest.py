import gc
import os
import warnings
from types import SimpleNamespace

import pytest

from ortkv._cli import main


def pytest_collection_finish():
    """Walking PyTorch's objects for cycles took a sixth of the export tests' time."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 50)


def pytest_runtest_setup(item):
    if item.get_closest_marker("dry_cuda"):
        from tools.checks import dry_cuda

        if reason := dry_cuda.unavailable():
            (pytest.fail if os.environ.get("ORTKV_CI") else pytest.skip)(f"no dry run: {reason}")


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, in an empty folder, and asserts its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            actual = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert actual == status, out + err
        assert "Traceback" not in err and "Unexpected" not in err, err
        return SimpleNamespace(out=out, err=err)

    return run
