"""All of a cache's tensors, each in the holder that its update asks for."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ortkv._errors import Error, listing
from ortkv._runtime.feeds import Symbols
from ortkv._runtime.ort.arrays import shape_of, to_host
from ortkv._runtime.ort.device import Host
from ortkv._runtime.state.append import Append
from ortkv._runtime.state.fixed import Fixed
from ortkv._runtime.state.holder import Counts, Holder
from ortkv._runtime.state.replace import Replace
from ortkv._runtime.state.window import AppendedWindow, Window, WrittenWindow
from ortkv._runtime.state.write import Write
from ortkv_format.encodings import Encodings, graph_for, stored_tensors
from ortkv_format.manifest import Manifest

HOLDERS: dict[str, type[Holder]] = {
    "fixed": Fixed,
    "append": Append,
    "write": Write,
    "replace": Replace,
}
"""By `CacheTensor.update`."""
_WINDOWS: dict[str, type[Holder]] = {"append": AppendedWindow, "write": WrittenWindow}


@dataclass
class Store:
    """What bindings point at. Whatever moves a tensor makes a new store, with no bindings."""

    manifest: Manifest
    encodings: Encodings
    graph: str
    """The graph that reads these encodings."""
    device: Host
    holders: list[Holder]
    symbols: Symbols
    idle: list[Any] = field(default_factory=list, init=False)
    """Bindings that no thread is using."""
    calls: dict[Any, Any] = field(default_factory=dict, init=False)
    """Combinations of input shapes that were already checked against `symbols`."""

    @property
    def dropped(self) -> int:
        """The oldest rows, which its windows no longer hold."""
        return next((h.dropped for h in self.holders if isinstance(h, Window)), 0)

    def __post_init__(self) -> None:
        if self.device.turn:  # Freeing a buffer is a command too.
            weakref.finalize(self, self.device.in_turn(_free), self.idle, self.holders)


def _free(*owners: list[Any]) -> None:
    for owner in owners:
        owner.clear()


class State(NamedTuple):
    """All that a step changes, so that it commits in one assignment."""

    store: Store
    counts: Counts

    @property
    def nbytes(self) -> int:
        return sum(holder.nbytes(self.counts) for holder in self.store.holders)

    def tensors(self, newest: int | None = None) -> dict[str, Any]:
        """Every tensor without its spare rows. Some may be OrtValues on the device."""
        return {n: x for h in self.store.holders for n, x in h.tensors(self.counts, newest).items()}

    def with_all_rows(self) -> dict[str, Any]:
        """As `tensors`, with zeros for the rows before a window, which no step can see."""
        tensors = self.tensors()
        for holder in (h for h in self.store.holders if isinstance(h, Window)):
            pads = [(0, 0)] * len(holder.shape)
            pads[holder.axis] = self.counts.length - holder.window, 0
            for name in holder.names if self.counts.length > holder.window else ():
                tensors[name] = np.pad(to_host(tensors[name]), pads)
        return tensors

    def committed(self, staged: list[Any], carried: Mapping[str, Any], rows: int) -> State:
        """The state after a step of `rows` rows, which filled each holder's `staged` memory."""
        store, counts = self
        holders = [h.commit(counts, x, rows) for h, x in zip(store.holders, staged, strict=True)]
        return self._with(holders, Counts(counts.length + rows, counts.held + rows, carried))

    def with_room(self, rows: int) -> State:
        """The same contents, in memory that `rows` more will fit."""
        return self._with([h.with_room(self.counts, rows) for h in self.store.holders], self.counts)

    def expecting(self, rows: int) -> State:
        """As `with_room`, for rows that come in several runs. Windows make room for each."""
        holders, counts = self.store.holders, self.counts
        roomy = [h if isinstance(h, Window) else h.with_room(counts, rows) for h in holders]
        return self._with(roomy, counts)

    def writable(self, rows: int) -> State:
        """The same contents, ready for a run that writes `rows` rows in place."""
        state = self.with_room(rows)
        for holder in state.store.holders:
            holder.clear(self.counts, rows)
        return state

    def roll_back(self) -> None:
        for holder in self.store.holders:
            holder.clear(self.counts, 0)

    def forked(self, room: int = 0) -> State:
        return self._with([h.fork(self.counts, room) for h in self.store.holders], self.counts)

    def trimmed(self) -> State:
        """A copy whose windows hold no more rows than they must, as after saving and loading."""
        store, tensors, length = self.store, self.tensors(), self.counts.length
        return build_state(
            store.manifest, store.encodings, store.device, tensors, store.symbols, length
        )

    def recoded(self, encodings: Encodings, tensors: Mapping[str, Any]) -> State:
        """An independent state with other encodings, which takes `tensors` over in place of its
        own. They include any positions and counts that the encodings add.
        """
        store, merged = self.store, {**self.with_all_rows(), **tensors}
        length = self.counts.length
        return build_state(store.manifest, encodings, store.device, merged, store.symbols, length)

    def _with(self, holders: list[Holder], counts: Counts) -> State:
        moved = holders != self.store.holders
        return State(replace(self.store, holders=holders) if moved else self.store, counts)


def build_state(
    manifest: Manifest,
    encodings: Encodings,
    device: Host,
    tensors: Mapping[str, Any],
    symbols: Symbols,
    length: int = 0,
    room: int = 0,
) -> State:
    """The state that holds `tensors`, after steps of `length` rows. `room` more will fit."""
    entries = stored_tensors(manifest, encodings)
    if wrong := sorted({entry.name for entry in entries} ^ tensors.keys()):
        raise Error(f"This cache lacks, or cannot hold, {listing(wrong)}.")
    held = length
    by_kind: dict[type[Holder], dict[Any, Any]] = {}
    for entry in entries:
        kinds = _WINDOWS if entry.grows and entry.grows.window else HOLDERS
        by_kind.setdefault(kinds[entry.update], {})[entry] = tensors[entry.name]
        if entry.grows and entry.encoding.tokens == "chosen":
            held = shape_of(tensors[entry.name])[entry.grows.axis]
    carried = {e.name: _placed(x, device) for e, x in by_kind.get(Replace, {}).items()}
    counts = Counts(length, held, carried)
    holders = [h for k, given in by_kind.items() for h in k.hold(given, device, counts, room)]
    graph = graph_for(manifest, encodings)
    return State(Store(manifest, encodings, graph, device, holders, symbols), counts)


def _placed(tensor: Any, device: Host) -> Any:
    is_array = isinstance(tensor, np.ndarray)
    return device.place(np.require(tensor, requirements=("C", "A"))) if is_array else tensor
