"""Which keys a mask may show to a row, worked out from the integer program that builds it.

    And(column <= row, column > row - 8)  ->  from row - 7, and before row + 1

What it cannot follow, such as a padding mask, is taken to show every key.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ...ir import dims, periodic
from ...ir.constants import as_list
from ...ir.dims import Atom, Dim
from ...ir.graph import BOOL, DOUBLE, FLOAT, INT32, INT64, VIEWS, Tensor
from .masks import HIDDEN

ROW, COLUMN = Atom("a row"), Atom("a column")
Places = Mapping[int, Dim]  # for some of a tensor's axes, the index along it
Interval = tuple[Dim, Dim]  # inclusive
_DEEPEST = 40
_SWAPPED = {"Greater": "Less", "GreaterOrEqual": "LessOrEqual"}


class Span(NamedTuple):
    """The columns from `first` and before `stop`, in terms of `ROW`. None is no limit."""

    first: Dim | None = None
    stop: Dim | None = None


def visible(bias: Tensor, first_row: Dim = 0) -> Span:
    """Outside the span, the bias of an attention hides every key. `ROW` starts at `first_row`."""
    places = {bias.rank - 2: dims.of(ROW) - first_row, bias.rank - 1: dims.of(COLUMN)}
    return _unhidden(bias, {a: place for a, place in places.items() if bias.shape[a] != 1}, 0)


def interval(x: Tensor, places: Places, depth: int = 0) -> Interval | None:
    """Bounds on the whole numbers that x holds at those indices, whatever the others are."""
    if x.dtype not in (INT32, INT64, FLOAT, DOUBLE) or x.known_shape is None or depth == _DEEPEST:
        return None
    if x.op == "iota" and 0 in places:
        return (x.node.attrs["start"] + places[0],) * 2
    if x.fill is not None and x.dtype in (FLOAT, DOUBLE):
        return (int(x.fill),) * 2 if float(x.fill).is_integer() else None
    if not places and x.bounds is not None:
        return x.bounds
    if not places and (entries := as_list(x)) and len(set(entries)) == 1:
        return entries[0], entries[0]
    rounds = x.op == "Floor" and x.source.op == "Div"
    node = x.source if rounds else x
    found = [interval(*pair, depth + 1) for pair in _operands(node, places)]
    known = [pair for pair in found if pair is not None]
    if (
        not known
        or len(known) < len(found)
        or (node.op == "Div" and x.dtype in (FLOAT, DOUBLE)) > rounds
    ):
        return None
    return _combined(node.op, known)


def _combined(name: str, known: list[Interval]) -> Interval | None:
    match name, known:
        case "reshape" | "transpose" | "slice" | "repeat" | "barrier" | "Cast" | "Floor", [same]:
            return same
        case "Neg", [(low, high)]:
            return -high, -low
        case "Add", [(a, b), (c, d)]:
            return a + c, b + d
        case "Sub", [(a, b), (c, d)]:
            return a - d, b - c
        case ("Mul", [(a, b), (int(c), d)] | [(int(c), d), (a, b)]) if c == d:
            return (a * c, b * c) if c >= 0 else (b * c, a * c)
        case "Div", [(a, b), (int(c), d)] if c == d and c > 0 and dims.nonnegative(a):
            return periodic.floor_divide(a, c), periodic.floor_divide(b, c)
        case "Mod", [(a, b), (int(c), d)] if c == d and c > 0 and dims.nonnegative(a):
            return (a - c * periodic.floor_divide(a, c),) * 2 if a == b else (0, c - 1)
    return None


def _operands(x: Tensor, places: Places) -> Iterator[tuple[Tensor, Places]]:
    """Each operand, with the indices at which it is read. None if those cannot be followed."""
    node, attrs = x.node, x.node.attrs
    if any(operand.known_shape is None for operand in node.operands):
        return
    if node.axes is not None and node.axes.mutual:
        for operand in node.operands:
            moved = {axis - x.rank + operand.rank: place for axis, place in places.items()}
            yield operand, {a: p for a, p in moved.items() if a >= 0 and operand.shape[a] != 1}
    elif x.op == "transpose":
        yield x.source, {attrs["perm"][axis]: place for axis, place in places.items()}
    elif x.op == "reshape":
        outer, inner = ([a for a, n in enumerate(t.shape) if n != 1] for t in (x, x.source))
        if [x.shape[a] for a in outer] == [x.source.shape[a] for a in inner]:
            yield x.source, {b: places[a] for a, b in zip(outer, inner, strict=True) if a in places}
    elif x.op == "slice" and (rows := attrs["window"]).outer == 1:
        yield x.source, {a: p + rows.start * (a == rows.axis) for a, p in places.items()}
    elif x.op == "barrier" or (x.op == "repeat" and attrs["axis"] not in places):
        yield x.source, places
    elif x.op == "repeat" and x.source.shape[attrs["axis"]] == 1:
        yield x.source, {axis: place for axis, place in places.items() if axis != attrs["axis"]}


def _stored(shown: np.ndarray, places: Places) -> Span:
    """A stored mask's band, if it has one below its diagonal."""
    down, across = sorted(places)
    shown = np.asarray(shown.any(tuple(a for a in range(shown.ndim) if a not in places)))
    back = int((np.arange(len(shown)) - shown.argmax(1))[shown.any(1)].max(initial=0))
    return _solved(places[down] - back - places[across]) if back < len(shown) - 1 else Span()


def _is_stored(x: Tensor, places: Places) -> bool:
    return x.op == "constant" and x.value is not None and x.value.size > 0 and len(places) == 2


def _unhidden(x: Tensor, places: Places, depth: int) -> Span:
    if _is_stored(x, places):
        return _stored(~(np.asarray(x.value, np.float32) <= HIDDEN), places)
    given = list(_operands(x, places)) if depth < _DEEPEST and x.fill is None else []
    fills = [None if operand.fill is None else float(operand.fill) for operand, _ in given]
    hidden = [fill is not None and fill <= HIDDEN for fill in fills]
    if x.op == "Where" and given:
        condition, *branches = given
        spans = [
            _both(_where(*condition, wanted, depth + 1), _unhidden(*branch, depth + 1))
            for wanted, branch, hides in zip((True, False), branches, hidden[1:], strict=True)
            if not hides
        ]
        return _either(*spans) if len(spans) == 2 else next(iter(spans), Span())
    if x.op == "Mul" and any(hidden):  # (1 - shown) * lowest
        return _where(*given[hidden.index(True) - 1], False, depth + 1)
    if x.op == "Sub" and given:  # less a bias
        return _unhidden(*given[0], depth + 1)
    enlarges = x.op == "Mul" and any(fill is not None and fill >= 1 for fill in fills)
    followed = [pair for pair, fill in zip(given, fills, strict=True) if fill is None]
    spans = [_unhidden(*pair, depth + 1) for pair in followed]
    if x.op in ("Add", "Min") and len(spans) == 2:
        return _both(*spans)
    keeps = enlarges or (x.op == "Max" and any(hidden)) or x.op == "Cast" or x.op in VIEWS
    return spans[0] if keeps and len(spans) == 1 else Span()


def _where(x: Tensor, places: Places, wanted: bool, depth: int) -> Span:
    """Where x may be true, or false. It may also be a number that is then 1, or 0."""
    if _is_stored(x, places) and x.dtype == BOOL:
        return _stored(np.asarray(x.value) == wanted, places)
    given = list(_operands(x, places)) if depth < _DEEPEST else []
    if not given:
        return Span()
    if x.op in ("Less", "LessOrEqual", "Equal", *_SWAPPED):
        return _compared(x.op, given, wanted)
    if x.op == "Not" or (x.op == "Sub" and given[0][0].fill == 1):
        return _where(*given[-1], not wanted, depth + 1)
    if x.op in ("And", "Or"):
        spans = [_where(*pair, wanted, depth + 1) for pair in given]
        return _both(*spans) if (x.op == "And") == wanted else _either(*spans)
    keeps = x.op in VIEWS or (x.op == "Cast" and BOOL in (x.dtype, x.source.dtype))
    return _where(*given[0], wanted, depth + 1) if keeps else Span()


def _compared(name: str, given: list[tuple[Tensor, Places]], wanted: bool) -> Span:
    a, b = given[::-1] if name in _SWAPPED else given
    if name == "Equal":
        return _both(_at_most(a, b, 0), _at_most(b, a, 0)) if wanted else Span()
    strict = _SWAPPED.get(name, name) == "Less"
    return _at_most(a, b, int(strict)) if wanted else _at_most(b, a, int(not strict))


def _at_most(a: tuple[Tensor, Places], b: tuple[Tensor, Places], margin: int) -> Span:
    """Where `a + margin <= b` may hold."""
    inner = next(_operands(*a)) if a[0].op == "Abs" else None
    left, right = interval(*(inner or a)), interval(*b)
    if left is None or right is None:
        return Span()
    span = _solved(left[0] + margin - right[1])
    return _both(span, _solved(margin - left[1] - right[1])) if inner else span


def _solved(excess: Dim) -> Span:
    """The columns at which it is at most 0."""
    if (last := periodic.largest(excess, COLUMN, 0)) is not None:
        return Span(None, last + 1)
    last = periodic.largest(-excess, COLUMN, -1)
    return Span(None if last is None else last + 1)


def _ordered(a: Dim | None, b: Dim | None) -> tuple[Dim | None, Dim | None]:
    """The smaller and the larger, if one is so at every row."""
    for low, high in ((a, b), (b, a)):
        if low is not None and high is not None and periodic.nonnegative(high - low):
            return low, high
    return None, None


def _both(a: Span, b: Span) -> Span:
    """Either limit is a true one, so it takes the tighter where it can tell."""
    firsts = _ordered(a.first, b.first)[1], a.first, b.first
    stops = _ordered(a.stop, b.stop)[0], a.stop, b.stop
    return Span(*(next((n for n in limits if n is not None), None) for limits in (firsts, stops)))


def _either(a: Span, b: Span) -> Span:
    return Span(_ordered(a.first, b.first)[0], _ordered(a.stop, b.stop)[1])
