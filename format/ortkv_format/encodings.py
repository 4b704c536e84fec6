"""How a cache may store its tensors, and what follows: its extra tensors, and its graph."""

from dataclasses import replace
from typing import Literal

from .manifest import CacheTensor, Encoding, Growth, Manifest

Encodings = dict[str, Encoding]
"""One for each entry of the manifest's `cache`, by name."""

NARROW_TYPES = ("float16", "int8")
"""What keys and values may be stored as. Each names a variant of the `compressed` graph."""
SCALE_ENTRIES = {"int8": 2}
"""How much longer a stored row is, in a type whose rows end in their scale."""


def exact_encodings(manifest: Manifest) -> Encodings:
    """Those of a cache as `prime` makes it."""
    return {entry.name: entry.encoding for entry in manifest.cache}


def lossy_encodings(manifest: Manifest, dtype: str | None = None) -> Encodings:
    """Every attention holds chosen tokens, as `dtype` or else in the declared type."""
    exact = exact_encodings(manifest)
    names = [name for pair in manifest.attention for name in (pair.keys, pair.values)]
    return exact | {name: Encoding(dtype or exact[name].dtype, "chosen") for name in names}


def encodings_read_by(manifest: Manifest, graph: str) -> Encodings | None:
    """None unless `graph` is one that reads this bundle's caches."""
    if graph == "query":
        return exact_encodings(manifest)
    if manifest.attention and graph in ("compressed", *NARROW_TYPES):
        return lossy_encodings(manifest, graph if graph in NARROW_TYPES else None)
    return None


def graph_for(manifest: Manifest, encodings: Encodings) -> str:
    """The name of the graph that reads a cache with these encodings."""
    for graph in ("query", "compressed", *NARROW_TYPES):
        if encodings_read_by(manifest, graph) == encodings:
            return graph
    raise ValueError("no graph reads its encodings")


def stored_tensors(manifest: Manifest, encodings: Encodings) -> list[CacheTensor]:
    """The manifest's `cache` as encoded, with the positions and counts of chosen tokens."""
    entries = {entry.name: _encoded(entry, encodings[entry.name]) for entry in manifest.cache}
    if encodings != exact_encodings(manifest):  # Only `query` can do without old rows.
        entries = {name: _without_window(entry) for name, entry in entries.items()}
    for pair in manifest.attention:
        keys = entries[pair.keys]
        for name, dtype in ((pair.positions, "int64"), (pair.log_counts, "float32")):
            if name and keys.encoding.tokens == "chosen":
                shape, grows = keys.shape and keys.shape[:3], keys.grows and Growth(2, None)
                encoding = Encoding(dtype, "chosen")
                update: Literal["append", "fixed"] = "append" if grows else "fixed"
                entries[name] = CacheTensor(name, shape, update, encoding, grows)
    return list(entries.values())


def _without_window(entry: CacheTensor) -> CacheTensor:
    return replace(entry, grows=entry.grows and replace(entry.grows, window=None))


def _encoded(entry: CacheTensor, encoding: Encoding) -> CacheTensor:
    if encoding == entry.encoding:
        return entry
    if entry.shape and (extra := SCALE_ENTRIES.get(encoding.dtype or "")):
        *rows, width = entry.shape
        entry = replace(entry, shape=(*rows, width + extra if isinstance(width, int) else None))
    return replace(entry, encoding=encoding)
