"""Traces `for t in range(length)` as one scan, so that the length stays symbolic.

The body runs three times, and its calls are recorded. An argument that comes from the turn before
is state, `x[:, t]` is a row of an input, and `y[:, t] = ...` or a list that is later stacked is a
result. The calls are then made once more between markers, which `scans.py` closes into a `Scan`.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ortkv_models.export import recurrences
from ortkv_models.export.lines import is_users
from ortkv_models.export.scans import Markers

Namespace = dict[str, Any]
_TURNS = 3  # The first starts from the initial state, and the other two must be alike.
_JOINS = (torch.stack, torch.cat, torch.concat)


class NotAScan(Exception):
    """The loop does something that a scan cannot."""


def _namespaces(model: nn.Module) -> list[Namespace]:
    """The globals of the files that define its layers, and of those that they import from."""

    def behind(values: list[Any]) -> dict[int, Namespace]:
        functions = (inspect.unwrap(x) for x in values if inspect.isfunction(x))
        found = [getattr(function, "__globals__", {}) for function in functions]
        found += [vars(x) for x in values if inspect.ismodule(x)]
        return {id(s): s for s in found if s.get("__file__") and is_users(s["__file__"])}

    kinds = {kind for layer in model.modules() for kind in type(layer).__mro__}
    spaces = behind([value for kind in kinds for value in vars(kind).values()])
    spaces |= behind([value for space in spaces.values() for value in space.values()])
    return [space for space in spaces.values() if "range" not in space]


def with_scans(model: nn.Module, call: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
    """Trace a call, with its loops over the inputs' lengths as scans, or raise `NotAScan`."""
    lengths = (n for x in inputs for n in x.shape if isinstance(n, torch.SymInt))
    loops = _Loops({symbol for n in lengths for symbol in free_symbols(n)})
    if not loops.symbols:
        return call(inputs)
    try:
        with contextlib.ExitStack() as undo:
            for space in (*_namespaces(model), vars(recurrences)):
                names = {name: f for name, f in recurrences.BY_ROWS.items() if name in space}
                undo.enter_context(_patched(space, {"range": loops.range_type(), **names}))
            with loops:
                result = call(inputs)
            if loops.open:
                raise NotAScan("It was left early.")
            return pytree.tree_map_only(Tensor, loops.current, result)
    except Exception as error:
        if loops.met:
            raise NotAScan(str(error)) from error
        raise


@contextlib.contextmanager
def _patched(space: Namespace, names: Namespace) -> Iterator[None]:
    before = {name: space[name] for name in names if name in space}
    space.update(names)
    try:
        yield
    finally:
        del space["range"]
        space.update(before)


class _Turn:
    """The loop's variable plus a constant. It can only index, so no branch on it goes unseen."""

    def __init__(self, offset: int = 0) -> None:
        self.offset = offset

    def __add__(self, other: int) -> "_Turn":
        return _Turn(self.offset + other)

    def __repr__(self) -> str:
        return f"t+{self.offset}"

    def __eq__(self, other: object) -> bool:
        raise NotAScan("It compares its variable.")

    def __bool__(self) -> bool:
        raise NotAScan("It branches on its variable.")


class _Place(NamedTuple):
    """Where in a loop a tensor was made."""

    turn: int
    call: int
    result: int


@dataclass
class _Call:
    func: Any
    leaves: list[Any]  # its arguments
    structure: pytree.TreeSpec
    places: list[_Place | None]  # of each argument, if this loop made it
    results: list[Any]  # kept, so that their ids stay theirs


@dataclass(eq=False)
class _Loop:
    markers: Markers
    turns: list[list[_Call]] = field(default_factory=list)
    places: dict[int, _Place] = field(default_factory=dict)  # by the tensor's id
    values: list[list[Any]] = field(default_factory=list)  # each call's results in the scan's body
    lasts: dict[tuple[int, int], Tensor] = field(default_factory=dict)  # of the state

    def is_new(self, x: Tensor) -> bool:
        """Whether the latest turn made it."""
        return id(x) in self.places and self.places[id(x)].turn == len(self.turns) - 1

    def record(self, func: Any, args: Any, kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        places = [self.places.get(id(leaf)) for leaf in leaves]
        if is_store := func is Tensor.__setitem__:
            is_row = _row_index(args[0], args[1])
            if places[0] if is_row else not self.is_new(args[0]):
                raise NotAScan("It assigns to something other than a row of its result.")
        result = None if is_store and is_row else self._apply(func, args, kwargs)
        results = pytree.tree_leaves(result)
        if is_store or any(isinstance(x, Tensor) for x in results):
            turn = self.turns[-1]
            for index, x in enumerate(results):
                is_given = any(x is leaf for leaf in leaves)  # as by a cast that changes nothing
                if isinstance(x, Tensor) and not is_given:
                    self.places[id(x)] = _Place(len(self.turns) - 1, len(turn), index)
            turn.append(_Call(func, leaves, structure, places, results))
        return result

    def _apply(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is Tensor.__getitem__ and (row := _row_index(*args)):
            if id(args[0]) in self.places:
                raise NotAScan("It indexes a tensor of its own by its variable.")
            return self.markers.row(args[0], row.axis)[row.rest]
        return func(*args, **kwargs)

    def close(self) -> None:
        """Make the calls once more, on the scan's own state."""
        if len({len(turn) for turn in self.turns}) > 1:
            raise NotAScan("Its turns differ.")
        states: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # the first value, and the marker
        stores = []
        for calls in zip(*self.turns, strict=True):
            last = calls[-1]
            if len({(call.func, str(call.structure)) for call in calls}) > 1:
                raise NotAScan("Its turns differ.")
            leaves = [self._argument(calls, index, states) for index in range(len(last.leaves))]
            args, kwargs = pytree.tree_unflatten(leaves, last.structure)
            if last.func is Tensor.__setitem__ and (row := _row_index(args[0], args[1])):
                stores.append((args[0], row, args[2].clone()))  # It may yet be changed in place.
                self.values.append([])
            else:
                self.values.append(pytree.tree_leaves(self._apply(last.func, args, kwargs)))
        if not self.markers.has_rows:
            raise NotAScan("It reads no rows.")
        nexts = [self.values[call][result] for call, result in states]
        for (first, _), following in zip(states.values(), nexts, strict=True):
            if (first.shape, first.dtype) != (following.shape, following.dtype):
                raise NotAScan("Its state changes shape.")
        lasts = self.markers.carry([state for _, state in states.values()], nexts)
        self.lasts = dict(zip(states, lasts, strict=True))
        for target, row, value in stores:
            self._store(target, row, value)

    def _argument(self, calls: Sequence[_Call], index: int, states: dict[Any, Any]) -> Any:
        given, places = zip(*((c.leaves[index], c.places[index]) for c in calls), strict=True)
        if not any(places):
            if len({id(x) if isinstance(x, Tensor) else repr(x) for x in given}) > 1:
                raise NotAScan("An argument changes from turn to turn.")
            return given[0]
        made = (places[-1] or _Place(0, -1, -1))[1:]
        if places == tuple(_Place(turn, *made) for turn in range(_TURNS)):
            return self.values[made[0]][made[1]]
        if places != (None, *(_Place(turn, *made) for turn in range(_TURNS - 1))):
            raise NotAScan("It reads further back than one turn.")
        if made not in states:
            states[made] = given[0], self.markers.state(given[0])
        if states[made][0] is not given[0]:
            raise NotAScan("Its state has two first values.")
        return states[made][1]

    def _store(self, target: Tensor, row: "_Row", value: Tensor) -> None:
        readers = [c for c in self.turns[-1] if any(leaf is target for leaf in c.leaves)]
        is_whole = all(i is None or i is ... or i == slice(None) for i in row.rest)
        if len(readers) > 1 or not is_whole or target.shape[row.axis] != self.markers.length:
            raise NotAScan("It reads its result, or fills only a part of it.")
        shape = [*target.shape]
        shape[row.axis : row.axis + 1] = [1] * row.keeps_axis
        value = value.to(target.dtype)
        value = value if [*value.shape] == shape else value.expand(shape)
        rows = value.squeeze(row.axis) if row.keeps_axis else value
        target.copy_(self.markers.stacked(rows, row.axis))

    def joined(self, func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        """`torch.stack` or `torch.cat` of what each turn added to a list."""
        made = self.places[id(tensors[0])][1:]
        if [self.places.get(id(x)) for x in tensors] != [_Place(t, *made) for t in range(_TURNS)]:
            raise NotAScan("Its list has more than one entry for each turn.")
        row = self.values[made[0]][made[1]]
        if func is torch.stack:
            return self.markers.stacked(row, dim % (row.ndim + 1))
        dim %= row.ndim
        return self.markers.stacked(row, dim).flatten(dim, dim + 1)


class _Row(NamedTuple):
    axis: int
    rest: tuple[Any, ...]  # the index, for a tensor without that axis
    keeps_axis: bool


def _row_index(x: Tensor, index: Any) -> _Row | None:
    """The meaning of an index that has `t` or `t : t + 1` in it."""
    index = index if isinstance(index, tuple) else (index,)
    starts = [i.start if isinstance(i, slice) else i for i in index]
    at = next((n for n, start in enumerate(starts) if isinstance(start, _Turn)), None)
    if at is None:
        return None
    before, after, keeps_axis = index[:at], index[at + 1 :], isinstance(index[at], slice)
    is_plain = all(i is None or i is ... or type(i) in (int, slice) for i in before + after)
    if not is_plain or repr(index[at]) not in (repr(_Turn()), repr(slice(_Turn(), _Turn(1)))):
        raise NotAScan("It reads rows other than that of its turn.")
    ahead, behind = (sum(i is not None for i in part) for part in (before, after))
    axis = x.ndim - 1 - behind if ... in before else ahead
    return _Row(axis, (*before, *[None] * keeps_axis, *after), keeps_axis)


class _Loops(TorchFunctionMode):
    """Records the loop that is open, and gives later code the results of those that have closed."""

    def __init__(self, symbols: set[Any]) -> None:
        super().__init__()
        self.symbols, self.met = symbols, False
        self.open: _Loop | None = None
        self._closed: list[_Loop] = []
        self._is_closing = False  # The recorded arguments then stand for themselves.
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # of what a loop changes in place

    def range_type(self) -> type:
        loops = self

        class Range(type):
            def __call__(cls, *args: Any) -> Iterable[Any]:
                from_zero = len(args) == 1 or (len(args) == 2 and repr(args[0]) == "0")
                is_symbolic = from_zero and isinstance(args[-1], torch.SymInt)
                if is_symbolic and loops.symbols & {*free_symbols(args[-1])}:
                    loops.met = True
                    return loops.turns(args[-1])
                return range(*args)

            def __instancecheck__(cls, instance: Any) -> bool:
                return isinstance(instance, range)

        return Range("range", (), {})

    def turns(self, length: torch.SymInt) -> Iterator[_Turn]:
        if self.open:
            raise NotAScan("It lies within another.")
        loop = self.open = _Loop(Markers(length))
        for _ in range(_TURNS):
            loop.turns.append([])
            yield _Turn()
        self.open, loop.markers = None, Markers(length)
        self._is_closing = True
        loop.close()
        self._is_closing = False
        self._closed.append(loop)

    def current(self, x: Tensor) -> Tensor:
        """What a tensor stands for, now that the loops which made or changed it have closed."""
        if id(x) in self._copies:
            return self.current(self._copies[id(x)][1])
        if (loop := self._maker(x)) is None:
            return x
        place = loop.places[id(x)]
        if place.turn != _TURNS - 1 or place[1:] not in loop.lasts:
            raise NotAScan("Something other than its state or its rows is read after it.")
        return self.current(loop.lasts[place[1:]])

    def _maker(self, x: Any) -> _Loop | None:
        return next((loop for loop in self._closed if id(x) in loop.places), None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if self._is_closing:
            return func(*args, **kwargs)
        loop = self._maker(args[0][0]) if func in _JOINS and args and len(args[0]) else None
        if loop and loop.places[id(args[0][0])].turn == 0:
            return loop.joined(func, *args, **kwargs)
        if self._closed or self._copies:
            args, kwargs = pytree.tree_map_only(Tensor, self.current, (args, kwargs))
        if self.open is None:
            return func(*args, **kwargs)
        if name.endswith("_") and not name.endswith("__") and not self.open.is_new(args[0]):
            copy = self.open.record(Tensor.clone, args[:1], {})  # The old value is needed again.
            self._copies[id(args[0])] = args[0], copy
            args = (copy, *args[1:])
        return self.open.record(func, args, kwargs)
