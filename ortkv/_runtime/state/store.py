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
from ortkv._runtime.state.holder import Counts, Holder, Selection, Spans
from ortkv._runtime.state.replace import Replace, with_mark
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
_MOST_SPANS = 256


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


def _with_span(spans: Spans, start: int, stop: int) -> Spans:
    """The oldest merge, so that they stay few."""
    if len(spans) >= _MOST_SPANS:
        spans = ((spans[0][0], spans[1][1]), *spans[2:])
    return (*spans, (start, stop))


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
        length, held, _, sealed, alike, marks = counts
        if rows > 1 and not store.manifest.is_causal:
            sealed = _with_span(sealed, length, length + rows)
        after = Counts(length + rows, held + rows, carried, sealed, alike, marks)
        return self._with(holders, after)

    def marked(self) -> State:
        """The same, which the next step can be taken back to although it replaces tensors."""
        store, counts = self
        return State(store, Counts(*counts[:-1], with_mark(counts))) if counts.carried else self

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

    @property
    def earliest(self) -> int:
        """The least length whose rows or values it still has."""
        return max((holder.earliest(self.counts) for holder in self.store.holders), default=0)

    def stop_before(self, length: int) -> int | None:
        """The greatest length up to this one that `truncated` takes, if there is any."""
        counts = self.counts
        length = next((a for a, b in counts.sealed if a < length < b), length)
        stops = [m.length for m in counts.marks if m.length <= length]
        if counts.carried and length < counts.length:
            length = max(stops, default=-1)
        if length >= self.earliest:
            return length
        return 0 if 0 in stops or not counts.carried else None

    def truncated(self, length: int) -> State:
        """As it was at an earlier length, in the same memory. `roll_back` erases the later rows."""
        store, counts = self
        holders, mark = store.holders, next((m for m in counts.marks if m.length == length), None)
        if length == 0:
            holders = [replace(h, dropped=0) if isinstance(h, Window) else h for h in holders]
        return self._with(
            holders,
            Counts(
                length,
                length and counts.held - (counts.length - length),
                mark.restored(store.device) if mark else counts.carried,
                tuple(span for span in counts.sealed if span[0] < length),
                None if counts.alike is None else np.minimum(counts.alike, length),
                tuple(m for m in counts.marks if m.length < length),
            ),
        )

    def selected(self, selection: Selection, symbols: Symbols, alike: np.ndarray | None) -> State:
        """With those entries of the batch, once the selection's `writes` are done."""
        store, counts = self
        holders = [h for old in store.holders for h in old.select(counts, selection, store.device)]
        carried = selection.of_each(counts.carried, store.device)
        if symbols != store.symbols or holders != store.holders:
            store = replace(store, holders=holders, symbols=symbols)
        later = selection._replace(writes=[])
        marks = tuple(m._replace(selections=(*m.selections, later)) for m in counts.marks)
        return State(store, counts._replace(carried=carried, alike=alike, marks=marks))

    def trimmed(self) -> State:
        """A copy whose windows hold no more rows than they must, as after saving and loading."""
        return self._rebuilt(self.store.encodings, self.tensors())

    def recoded(self, encodings: Encodings, tensors: Mapping[str, Any]) -> State:
        """An independent state with other encodings, which takes `tensors` over in place of its
        own. They include any positions and counts that the encodings add.
        """
        state = self._rebuilt(encodings, {**self.with_all_rows(), **tensors})
        # It has zeros for the rows before a window, and nothing for those that were evicted.
        slid = any(
            isinstance(h, Window) and h.window < self.counts.length for h in self.store.holders
        )
        if slid or state.counts.held < self.counts.held:
            return state._replace(counts=state.counts._replace(sealed=((0, self.counts.length),)))
        return state

    def _rebuilt(self, encodings: Encodings, tensors: Mapping[str, Any]) -> State:
        store, (length, _, _, sealed, *_) = self
        arguments = store.manifest, encodings, store.device, tensors, store.symbols, length
        return build_state(*arguments, sealed=sealed)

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
    sealed: Spans = (),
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
    counts = Counts(length, held, carried, sealed)
    holders = [h for k, given in by_kind.items() for h in k.hold(given, device, counts, room)]
    graph = graph_for(manifest, encodings)
    return State(Store(manifest, encodings, graph, device, holders, symbols), counts)


def _placed(tensor: Any, device: Host) -> Any:
    is_array = isinstance(tensor, np.ndarray)
    return device.place(np.require(tensor, requirements=("C", "A"))) if is_array else tensor
