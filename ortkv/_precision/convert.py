"""Copies of a bundle whose operators compute in integers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ortkv._bundle.folder import BundleFolder, Kind, edited
from ortkv._precision.search import Choice
from ortkv._runtime.cache import Cache
from ortkv._runtime.session import ExactSession, engine_of
from ortkv._runtime.state.store import build_state
from ortkv_format.manifest import INTEGERS, Input, Manifest

if TYPE_CHECKING:
    from ortkv_passes import Operator

_OTHER_GRAPHS = ("whole", "compress")


def operators_of(bundle: BundleFolder) -> dict[str, Operator]:
    from ortkv_passes import CompiledGraph, find_operators

    bundle.secure_files()
    paths = _graph_paths(bundle.manifest, bundle.folder)
    return find_operators({name: CompiledGraph(path) for name, path in paths.items()})


def outright(bundle: BundleFolder, precision: str) -> Choice:
    """What `precision=` means for each operator, where nothing is measured."""
    fixed = {entry.name for entry in bundle.manifest.cache if not entry.grows}

    def of(operator: Operator) -> str:
        if not operator.is_attention:
            # No later layer averages out the error of one that gives an output.
            return "int8" if precision == "int4" and operator.gives_an_output else precision
        # A decoder's keys have a few huge features, and its steps are too short to gain.
        reads_fixed_keys = operator.nodes[0][1].input[1] in fixed
        return "int8" if reads_fixed_keys and precision != "int16" else "int16"

    return {name: of(operator) for name, operator in operators_of(bundle).items()}


def convert(bundle: Kind, choice: Choice) -> Kind:
    """A temporary copy with those precisions."""
    from ortkv_passes import convert_graphs

    def edit(folder: Path) -> Manifest:
        manifest = bundle.manifest
        done = convert_graphs(_graph_paths(manifest, folder), choice)
        coarsest = next((name for name in reversed(INTEGERS) if name in done.values()), None)
        unchecked = {"checked": False, "check": None, "verified": None}
        report = manifest.report | unchecked | {"precisions": done}
        return replace(manifest, precision=coarsest, report=report)

    return edited(bundle, edit)


def switchable(bundle: Kind, options: Mapping[str, Sequence[str]]) -> Kind:
    """A copy whose queries take one more input, `LEVELS`, which chooses among `options`."""
    from ortkv_passes import LEVELS, switch_graphs

    def edit(folder: Path) -> Manifest:
        manifest, shape = bundle.manifest, (len(options),)
        paths = _graph_paths(manifest, folder)
        switch_graphs({name: path for name, path in paths.items() if name != "prime"}, options)
        levels = Input(LEVELS, "int64", shape, "query", query_shape=shape)
        return replace(manifest, inputs=(*manifest.inputs, levels))

    return edited(bundle, edit)


def carried(cache: Cache, session: ExactSession) -> Cache:
    """The same cache, for a session of a converted copy of its bundle."""
    state, store = cache.state, cache.state.store
    device, tensors = engine_of(session).device, state.tensors()
    state = build_state(
        session.manifest, store.encodings, device, tensors, store.symbols, state.counts.length
    )
    return cache.holding(state, cache.compression)


def _graph_paths(manifest: Manifest, folder: Path) -> dict[str, Path]:
    files = manifest.graphs.items()
    return {name: folder / file for name, file in files if file and name not in _OTHER_GRAPHS}
