"""Writes a file or folder beside its place and swaps it in.

After a kill or a full disk, what was there before is still whole.
"""

import ctypes
import errno
import glob
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ortkv._errors import Error

if sys.platform != "win32":
    import fcntl

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_AT_FDCWD = -100
_EXCHANGE = 2  # RENAME_EXCHANGE on Linux and RENAME_SWAP on macOS


@contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path of the same name to write. It replaces `path` if the block ends well."""
    target = Path(os.path.realpath(path))
    with _workspace(target) as staged:
        if target.exists() and not target.is_file():
            kind = "a folder" if target.is_dir() else "not a regular file"
            raise Error(f"Cannot write '{path}': it is {kind}. Give the name of a file.")
        # Some writers make private files, so note the permissions that the umask gives.
        staged.touch()
        mode = (target if target.exists() else staged).stat().st_mode
        staged.unlink()
        yield staged
        staged.chmod(mode)
        _flush(staged)
        os.replace(staged, target)


@contextmanager
def atomic_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty folder to fill. It replaces `path`, and all in it, if the block ends well."""
    target = Path(os.path.realpath(path))
    with _workspace(target) as staged:
        recover_folder(target)
        if target.exists() and not target.is_dir():
            raise Error(f"Cannot write '{path}': it is a file. Give the name of a folder.")
        staged.mkdir()
        yield staged
        for written in [*staged.rglob("*"), staged]:
            _flush(written)
        _swap_in(staged, target)


@contextmanager
def scratch_space(folder: Path | None = None) -> Iterator[None]:
    """For a block that writes in `folder`, or else temporary files: a full disk is an `Error`."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM and "usable temporary directory" not in str(error):
            raise
        what, other = (f"'{folder}'", "name") if folder else ("a temporary file", "set TMPDIR to")
        raise Error(
            f"Cannot write {what}: {error.strerror}. Free some space, or {other} another place."
        ) from error


def remove_folder(folder: Path) -> None:
    """Delete a folder so that others see it whole, or not at all."""
    aside = folder.with_name(f".{folder.name[:48]}.ortkv-{uuid.uuid4().hex}")
    with suppress(FileNotFoundError):  # Another process was first.
        folder.rename(aside)
    shutil.rmtree(aside, ignore_errors=True)


def recover_folder(path: Path) -> None:
    """Put back a folder that was set aside by a writer that was then killed."""
    with suppress(OSError):
        if not path.exists():
            _aside(path).rename(path)


def _swap_in(staged: Path, target: Path) -> None:
    if not target.exists():
        with suppress(OSError):  # Another writer may get there first.
            staged.rename(target)
            return
    if _exchange(staged, target):
        return
    # Two renames leave an instant with nothing at `target`, which `recover_folder` mends.
    aside = _aside(target)
    shutil.rmtree(aside, ignore_errors=True)
    target.rename(aside)
    try:
        staged.rename(target)
    finally:
        recover_folder(target)
    shutil.rmtree(aside, ignore_errors=True)


def _aside(target: Path) -> Path:
    return target.parent / f".{target.name}.ortkv.previous"


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, if the system and the file system can."""
    if sys.platform == "win32":
        return False
    libc, one, other = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        return libc.renameat2(_AT_FDCWD, one, _AT_FDCWD, other, _EXCHANGE) == 0
    return hasattr(libc, "renamex_np") and libc.renamex_np(one, other, _EXCHANGE) == 0


@contextmanager
def _workspace(target: Path) -> Iterator[Path]:
    """A path in a hidden folder beside `target`, which is locked while its writer lives."""
    prefix = f".{target.name[:48]}.ortkv-"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        sweep(target.parent, f"{glob.escape(prefix)}*")
        with ExitStack() as stack:
            folder = None
            while folder is None or not folder.exists():  # Until it is locked, it can be swept.
                folder = Path(tempfile.mkdtemp(prefix=prefix, dir=target.parent))
                _lock(folder, stack, wait=True)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            yield folder / target.name
    except OSError as error:
        raise Error(
            f"Cannot write '{target}': {error.strerror or error}. What was there is unchanged. "
            "Check the path, its permissions and the free space."
        ) from error
    with suppress(OSError):
        _flush(target.parent)


def sweep(parent: Path, pattern: str = ".*.ortkv-*") -> None:
    """Remove what killed writers left."""
    for folder in parent.glob(pattern):
        with ExitStack() as stack:
            if _lock(folder, stack, wait=False):
                shutil.rmtree(folder, ignore_errors=True)


def _lock(folder: Path, stack: ExitStack, *, wait: bool) -> bool:
    """Try for a lock that lasts until `stack` closes or this process dies."""
    if sys.platform == "win32":
        return False
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        return False
    return True


def _flush(path: Path) -> None:
    windows = sys.platform == "win32"
    if windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
