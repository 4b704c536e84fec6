import warnings
from types import SimpleNamespace

import pytest

from ortkv._cli import main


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
