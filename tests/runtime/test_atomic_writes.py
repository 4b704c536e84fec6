"""After a kill or a full disk at any point of a save, the earlier file or folder is whole."""

import errno
import itertools
import os
import signal
import sys

import pytest

import ortkv
from ortkv._bundle import atomic as _atomic
from tools.graphs import examples as graphs
from tools.graphs.examples import coupled, field, field_feeds

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="kills a forked writer")
pytestmark = pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")


def in_child(work):
    """The exit code of `work` in a forked process; negative for a signal."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        os._exit(work() or 0)
    finally:
        os._exit(99)


def killed_at(line, save):
    """Whether `save` was still running at its `line`th line that can touch the disk."""
    counter = itertools.count()

    def trace(frame, event, _):
        writing = frame.f_code.co_filename == _atomic.__file__ or frame.f_code.co_name == "save"
        if writing and event == "line" and next(counter) == line:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if writing else None

    def work():
        sys.settrace(trace)
        save()

    code = in_child(work)
    assert code in (0, -signal.SIGKILL)
    return code != 0


def versions(kind, path):
    """An old and a new thing to save at `path`, and a function that says which is there."""
    if kind == "cache":
        session = graphs.session(field)
        old, new = (session.prime(field_feeds(anchors=rows)[0]) for rows in (5, 90))
        return old, new, lambda: session.load_cache(path).anchors_digest == new.anchors_digest
    old, new = graphs.bundle(coupled), graphs.bundle(field)
    return old, new, lambda: ortkv.Bundle.load(path).fingerprint == new.fingerprint


@needs_fork
@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["cache", "bundle", "bundle by two renames"])
def test_a_kill_at_any_line(tmp_path, monkeypatch, kind, stride):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # A kill loses no written page.
    if "renames" in kind:
        monkeypatch.setattr(_atomic, "_exchange", lambda first, second: False)
    path = tmp_path / "saved"
    old, new, is_new = versions(kind, path)
    outcomes = []
    for line in itertools.count(step=stride):
        old.save(path)
        if not killed_at(line, lambda: new.save(path)):
            break
        outcomes.append(is_new())
    assert is_new()
    assert set(outcomes) == {False, True}
    assert list(tmp_path.iterdir()) == [path]


@needs_fork
@pytest.mark.parametrize("kind", ["cache", "bundle"])
def test_running_out_of_room(tmp_path, kind):
    import resource

    path = tmp_path / "saved"
    old, new, is_new = versions(kind, path)
    old.save(path)

    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        with pytest.raises(ortkv.Error, match="Cannot write"):
            new.save(path)

    assert in_child(work) == 0
    assert not is_new()
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_block_leaves_nothing(tmp_path):
    with pytest.raises(ortkv.Error, match="No space"), _atomic.atomic_file(tmp_path / "a") as path:
        path.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert list(tmp_path.iterdir()) == []


def test_a_cache_file_has_the_usual_permissions(tmp_path):
    (tmp_path / "usual").touch()
    graphs.session(field).prime(field_feeds()[0]).save(tmp_path / "cache")
    assert (tmp_path / "cache").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_writers_at_once_do_not_sweep_each_other(tmp_path):
    with _atomic.atomic_file(tmp_path / "a") as first:
        first.write_text("first")
        with _atomic.atomic_file(tmp_path / "a") as second:
            second.write_text("second")
    assert (tmp_path / "a").read_text() == "first"


def test_a_link_is_written_through_and_a_folder_is_refused(tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "link").symlink_to("real")
    with _atomic.atomic_file(tmp_path / "link") as path:
        path.write_text("new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_text() == "new"
    with pytest.raises(ortkv.Error, match="it is a folder"), _atomic.atomic_file(tmp_path):
        pass
