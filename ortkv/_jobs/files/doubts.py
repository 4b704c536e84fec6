"""Notices values that a graph would accept, and that are probably a mistake."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ortkv._errors import Error, listing
from ortkv._jobs.files.arrays import blocks, release

_IDENTIFIER = re.compile(
    r"((node|point|cell|elem(ent)?|vertex|face|probe|row|vtkoriginal\w+?)[-_ ]?)?"
    r"(ids?|idx|index|n[or]|num(ber)?|label)?\.?|#|unnamed: 0"
)
_ROWS_LOOKED_AT = 1000


def not_finite(array: np.ndarray, masks: bool = False) -> str | None:
    """Words on the entries that are NaN or infinite, if any. With `masks`, -inf is fine."""
    if array.dtype.kind != "f":
        return None
    count, first, seen = 0, 0, 0
    for block in blocks(array):
        bad = np.flatnonzero(~(block < np.inf) if masks else ~np.isfinite(block))
        first = seen + bad[0] if len(bad) and not count else first
        count, seen = count + len(bad), seen + block.size
    if not count:
        return None
    index = [int(i) for i in np.unravel_index(first, array.shape)]
    return f"NaN or infinity in {count:,} of its {array.size:,} values, the first at {index}"


def check_columns(
    path: Path, rows: np.ndarray, names: Sequence[str] | None, width: int | None
) -> None:
    """For a file whose columns were all taken, since none was chosen. `names` are lower case."""
    names = names or []
    axes = [name for name in names if name in ("x", "y", "z")]
    advice = f"Choose the columns as NAME={path.name}:A,B,C, by name or by number."
    advice = "Save it without that column." if path.suffix.lower() == ".npy" else advice
    if len(axes) > 1 and (numbers := [name for name in names if _IDENTIFIER.fullmatch(name)]):
        raise Error(
            f"{path} has the columns {listing(names)}, and {numbers[0]!r} numbers the rows: it is "
            f"no coordinate.{f' The input takes {width} columns.' if width else ''} {advice}"
        )
    if axes == names != []:
        return
    if (column := _counting_column(rows)) is not None:
        text = f"Column {column + 1} of {path} looks like row numbers, and is taken as data."
        warnings.warn(f"{text} {advice}", stacklevel=1)
    elif axes and len(names) in (2, 3):
        text = f"{path} has the columns {listing(names)}, not only coordinates, and all are taken."
        warnings.warn(f"{text} {advice}", stacklevel=1)


def _counting_column(array: np.ndarray) -> int | None:
    """Of a few columns of real numbers, the first or last if it holds rising whole numbers."""
    table = np.squeeze(array)
    if table.dtype.kind != "f" or table.ndim != 2 or len(table) < 4 or not 1 < table.shape[1] < 5:
        return None
    table = np.array(table[:_ROWS_LOOKED_AT])
    release(array)
    whole = (table == np.round(table)).all(0)
    counts = whole & (table[1:] > table[:-1]).all(0)
    varies = (table != table[0]).any(0)  # A line of probes may step by 1 along one axis.
    if not (varies & ~whole).any():
        return None
    return next((column for column in (0, table.shape[1] - 1) if counts[column]), None)
