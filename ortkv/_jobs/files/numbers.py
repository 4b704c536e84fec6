"""Reads the cells of a table as numbers, whichever way a spreadsheet spelled them."""

import re
from collections.abc import Iterable

_SPELLINGS = str.maketrans({"\u2212": "-", "\u2013": "-"})
_SPACED_THOUSANDS = re.compile(r"[+-]?\d{1,3}([ '\u00a0\u202f\u2009\u2019]\d{3})+([.,]\d*)?")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(([1-9]\d{{0,2}}([{other}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_WORDS = {"true": "1", "false": "0"}
_WORDS |= dict.fromkeys(("nan", "-nan", "na", "n/a", "#n/a", "null", "none"), "nan")
_WORDS |= {sign + word: sign + "inf" for sign in ("", "+", "-") for word in ("inf", "infinity")}


def parse(cell: str, mark: str) -> float | None:
    """The value of `cell` with `mark` as the decimal mark, or None if it is not a number."""
    text = cell.translate(_SPELLINGS).lower()
    if text in _WORDS:
        return float(_WORDS[text])
    if _SPACED_THOUSANDS.fullmatch(text):
        text = re.sub(r"[^\d.,+-]", "", text)
    text = re.sub(r"(?<=\d)d(?=[+-]\d)", "e", text)  # Fortran writes 1.5D+03.
    if not _NUMBER[mark].fullmatch(text):
        return None
    return float(text.replace("," if mark == "." else ".", "").replace(mark, "."))


def is_number(cell: str) -> bool:
    return any(parse(cell, mark) is not None for mark in ".,")


def evident_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark of the first cell that can be read in only one way."""
    for cell in cells:
        if "." in cell or "," in cell:
            marks = [mark for mark in ".," if parse(cell, mark) is not None]
            if len(marks) == 1:
                return marks[0]
    return None
