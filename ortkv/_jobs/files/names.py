"""Keeps a name from a model plain text, wherever it is written."""

import hashlib
import re

from ortkv._errors import printable

_LONGEST_STEM = 200
_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def file_stem(name: str) -> str:
    """A file name that stays in its folder on any system. `urllib.parse.unquote` reverses it."""
    stem = re.sub(r"[^\w .-]|^[. -]", _percent, name)
    if _DEVICES.match(stem):
        stem = re.sub("^.", _percent, stem)
    if len(stem.encode()) > _LONGEST_STEM:
        return f"{stem[:40]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return stem


def spreadsheet_text(text: str) -> str:
    """A CSV cell that a spreadsheet will not run as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _percent(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode())
