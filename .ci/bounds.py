"""Prints each requirement of pyproject.toml that has a lower bound, pinned to that bound.

With --installed it requires those versions here instead.
"""

import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
groups = settings["project"]["optional-dependencies"] | {
    "always": settings["project"]["dependencies"],
    "build": settings["build-system"]["requires"],
}
bounded = {"ortkv"}  # Its extras name each other.
for line in groups.pop("always") + [line for group in groups.values() for line in group]:
    wanted = Requirement(line)
    least = [part for part in wanted.specifier if part.operator in (">=", "~=")]
    assert least or wanted.name in bounded, f"{line} has no lower bound"
    bounded.add(wanted.name)
    if least and least[0].operator == ">=" and (not wanted.marker or wanted.marker.evaluate()):
        wanted.specifier, wanted.marker = SpecifierSet(f"=={least[0].version}"), None
        if "--installed" in sys.argv:
            assert (version := metadata.version(wanted.name)) in wanted.specifier, (line, version)
        else:
            print(wanted)
