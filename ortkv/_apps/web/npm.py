"""Gets the three files of onnxruntime-web that a page needs, once, through npm."""

import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

from ortkv._bundle.atomic import atomic_folder, scratch_space
from ortkv._errors import Error

PACKAGE = "onnxruntime-web@1.31.1"
_FILES = ("ort.wasm.min.mjs", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm")


def onnxruntime_web() -> Path:
    """Their folder, in the user's cache."""
    root = os.environ.get("ORTKV_CACHE_DIR") or user_cache_path("ortkv", appauthor=False)
    folder = Path(root, PACKAGE)
    if all((folder / name).is_file() for name in _FILES):
        return folder
    if (npm := shutil.which("npm")) is None:
        raise Error(f"The page needs {PACKAGE}, which npm fetches. Install Node.js.")
    with scratch_space(), tempfile.TemporaryDirectory(prefix="ortkv-") as scratch:
        command = [npm, "pack", "--loglevel=error", "--no-update-notifier", PACKAGE]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        if done.returncode:
            raise Error(f"npm could not fetch {PACKAGE}:\n{done.stderr.strip()[:600]}")
        (archive,) = Path(scratch).glob("*.tgz")
        with tarfile.open(archive) as package, atomic_folder(folder) as staged:
            for name in _FILES:
                if member := package.extractfile(f"package/dist/{name}"):
                    (staged / name).write_bytes(member.read())
    return folder
