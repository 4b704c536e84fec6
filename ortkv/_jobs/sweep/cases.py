"""Finds the cases in a folder of designs."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from ortkv._errors import Error, listing
from ortkv._jobs.files.draws import Draw
from ortkv._jobs.files.feeds import is_input
from ortkv._jobs.files.mesh.formats import is_mesh

_PLACEHOLDER = re.compile(r"\{(name)?\}")
_INDEXES = (".vtm", ".vtmb", ".vtpd", ".pvd", ".pvtu", ".pvtp", ".pvti", ".pvtr", ".pvts")


@dataclass(frozen=True)
class Case:
    name: str
    path: Path

    def fill(self, arguments: Sequence[str | Draw]) -> list[str | Draw]:
        """With this case's path for `{}`, and its name less the suffix for `{name}`."""

        def value(match: re.Match[str]) -> str:
            return _stem(self.path) if match[1] else str(self.path)

        return [_PLACEHOLDER.sub(value, a) if isinstance(a, str) else a for a in arguments]


def find_cases(
    folder: Path, arguments: Sequence[str | Draw], patterns: Sequence[str], output: Path
) -> list[Case]:
    """In order of name, where run2 comes before run10."""
    texts = [argument for argument in arguments if isinstance(argument, str)]
    if not any(map(_PLACEHOLDER.search, texts)):
        raise Error("No input changes from case to case. Write {} for a case's file: NAME={}.")
    entries = [p for p in folder.iterdir() if p.name[0] != "." and p.name != "__MACOSX"]
    entries = [path for path in entries if not output.resolve().is_relative_to(path.resolve())]
    if patterns:
        paths = [p for p in entries if any(fnmatch(p.name.lower(), x.lower()) for x in patterns)]
    elif any(re.search(r"\{\}[/\\]", text) for text in texts):
        paths = [path for path in entries if path.is_dir()]
    else:
        paths = _files(entries)
    if not paths:
        advice = "Check --match." if patterns else "For a folder each, write NAME={}/FILE."
        raise Error(f"{folder} holds no cases. {advice}")
    paths.sort(key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(24), path.name) + path.name)
    stems = Counter(_stem(path).casefold() for path in paths)
    return [Case(_stem(p) if stems[_stem(p).casefold()] == 1 else p.name, p) for p in paths]


def _files(entries: list[Path]) -> list[Path]:
    """The meshes, or where there is none, whatever can be read. A mesh's pieces are no cases."""
    indexes = [path for path in entries if path.suffix.lower() in _INDEXES and path.is_file()]
    texts = (index.read_text(errors="replace") for index in indexes)
    pieces = {Path(n).parts[0] for t in texts for n in re.findall(r'(?:Source|file)="([^"]+)', t)}
    entries = [path for path in entries if path.name not in pieces]
    paths = list(filter(is_mesh, entries)) or list(filter(is_input, entries))
    if paths and (others := sorted(path.name for path in set(entries) - set(paths))):
        warnings.warn(f"Not taken for cases: {listing(others)}. See --match.", stacklevel=1)
    return paths


def _stem(path: Path) -> str:
    return path.name if path.is_dir() else path.stem
