"""The bundles that `ortkv.InferenceSession` keeps in the user's cache folder."""

import json
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ortkv._api.bundle import Bundle
from ortkv._bundle.atomic import remove_folder, sweep
from ortkv._bundle.folder import MANIFEST
from ortkv._errors import Error

NAME_LENGTH = 32
_LIMIT_GB = "10"


class Entry(NamedTuple):
    folder: Path
    nbytes: int
    used: float
    """When a session last took it, in seconds since the epoch."""

    @property
    def model(self) -> str:
        """The file that it was compiled from, or the graph's name."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            return str(json.loads((self.folder / MANIFEST).read_bytes())["report"]["model"])
        return "(damaged)"


def root() -> Path:
    from platformdirs import user_cache_path

    cache = os.environ.get("ORTKV_CACHE_DIR") or user_cache_path("ortkv", appauthor=False)
    return Path(cache) / "bundles"


def limit() -> float:
    """The most bytes that the store holds."""
    text = os.environ.get("ORTKV_STORE_GB") or _LIMIT_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise Error(f"ORTKV_STORE_GB must be a number of gigabytes, not {text!r}.")


def entries() -> list[Entry]:
    """The most recently used first. Whatever else lies in the folder is not the store's."""
    found = []
    for folder in root().glob("[0-9a-f]" * NAME_LENGTH):
        with suppress(OSError):  # Another process may remove it meanwhile.
            found.append(Entry(folder, _size(folder), folder.stat().st_mtime))
    return sorted(found, key=lambda entry: -entry.used)


def take(key: str) -> Bundle | None:
    """The bundle of that name, unless it is missing or damaged."""
    try:
        bundle = Bundle.load(root() / key)
    except (Error, OSError):
        return None
    with suppress(OSError):  # A read-only store still serves.
        os.utime(bundle.folder)
    return bundle if "interface" in bundle.manifest.report else None


def put(key: str, bundle: Bundle) -> Bundle:
    """Keep `bundle` in place of the least recently used, and return the one to use."""
    if (most := limit()) == 0:
        return bundle
    # Another process may have finished first, and be using its own.
    if (earlier := take(key)) is not None:
        return earlier
    if (size := _size(bundle.folder)) > most:
        problem = f"Its bundle of {size / 1e9:.3g} GB is larger than ORTKV_STORE_GB allows."
    else:
        try:
            saved = Bundle.load(bundle.save(root() / key))
            trim(most)
            return saved
        except Error as error:
            problem = f"{error} ORTKV_CACHE_DIR sets the folder."
    warnings.warn(f"The model will be compiled again next time. {problem}", stacklevel=2)
    return bundle


def trim(most: float) -> list[Entry]:
    """Remove bundles until `most` bytes hold the rest, and return those. Open sessions go on."""
    kept, removed = entries(), []
    while kept and (most == 0 or sum(entry.nbytes for entry in kept) > most):
        removed.append(entry := kept.pop())
        try:
            remove_folder(entry.folder)
        except OSError as error:
            raise Error(f"Cannot remove '{entry.folder}': {error.strerror}.") from error
    sweep(root())
    return removed


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())
