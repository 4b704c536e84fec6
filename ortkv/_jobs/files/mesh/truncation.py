"""Tells that a file stops early, where VTK would invent the rest or crash."""

import re
from pathlib import Path

import numpy as np

_END_BYTES = 1024
_PLY_BYTES = {"char": 1, "short": 2, "int": 4, "float": 4, "double": 8}


def cut_short(path: Path) -> str | None:
    """What shows it, if anything does."""
    with path.open("rb") as file:
        head = file.read(_END_BYTES).lower()
        file.seek(max(path.stat().st_size - _END_BYTES, 0))
        tail = file.read().lower()
    if head.startswith(b"solid") and b"outer loop" in head and b"endsolid" not in tail:
        return "it has no `endsolid` line"
    is_text = head.startswith(b"# vtk") and re.search(rb"\nascii\s", head)
    if is_text and not tail.rstrip(b" \t").endswith(b"\n"):
        return "it stops in the middle of a line: end that line if the file is whole"
    if head.startswith(b"ply") and not _is_whole_ply(path.read_bytes()):
        return "it holds less than its header says"
    return None


def _is_whole_ply(content: bytes) -> bool:
    if not (end := re.search(rb"end_header[ \t]*(\r\n|\n|\r)", content)):
        return False
    header, body = content[: end.start()].decode("latin-1"), content[end.end() :]
    elements = []  # How many, and the bytes of each property's count, if it is a list, and entry.
    for count, text in re.findall(r"(?s)\selement\s+\S+\s+(\d+)(.*?)(?=\selement\s|$)", header):
        properties = re.findall(r"(?m)^\s*property\s+(?:list\s+(\w+)\s+)?(\w+)", text)
        elements.append((int(count), [(_size(a) if a else 0, _size(b)) for a, b in properties]))
    if re.search(r"format\s+ascii", header):
        lines = [line for line in body.splitlines() if line.strip()]
        if len(lines) < (total := sum(count for count, _ in elements)) or not total:
            return False
        words, needed = lines[total - 1].split(), 0
        for counted, _ in next(found for count, found in reversed(elements) if count):
            needed += 1 + (int(words[needed]) if counted and needed < len(words) else 0)
        return len(words) >= needed
    at = 0
    for count, sizes in elements:
        at = _after(body, at, count, sizes, "big_endian" in header)
    return at <= len(body)


def _after(body: bytes, at: int, count: int, sizes: list[tuple[int, int]], big: bool) -> int:
    """Where `count` binary records end."""
    for done in range(count):
        start = at
        counts: list[int] = []
        for counted, entry in sizes:
            length = int.from_bytes(body[at : at + counted], "big" if big else "little")
            counts += range(at - start, at - start + counted)
            at += counted + entry * (length if counted else 1)
        if at > len(body):
            break
        if not done and (end := start + count * (at - start)) <= len(body):
            records = np.frombuffer(body, np.uint8)[start:end].reshape(count, -1).take(counts, 1)
            if (records == records[0]).all():  # All are as long as the first, as is usual.
                return end
    return at


def _size(kind: str) -> int:
    bits = re.sub(r"\D", "", kind)
    return int(bits) // 8 if bits else _PLY_BYTES[kind.removeprefix("u")]
