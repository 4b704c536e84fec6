"""Brings a manifest or a cache's header up to the current format. The files stay as they are."""

from dataclasses import asdict
from typing import Any

from .encodings import encodings_read_by
from .manifest import Manifest

Json = dict[str, Any]


def migrated(data: Json) -> Json:
    for step in (_from_format_1,)[max(data["format"], 1) - 1 :]:
        data = step(data)
    return data


def migrated_header(data: Json, manifest: Manifest) -> Json:
    """Format 1 named the graph that reads a cache, from which its encodings follow."""
    if data["format"] > 1:
        return data
    encodings = encodings_read_by(manifest, data["graph"]) or {}
    return data | {"encodings": {name: asdict(entry) for name, entry in encodings.items()}}


def _from_format_1(data: Json) -> Json:
    """Declare each cache tensor's update and encoding, and each growing output's layout."""
    cache = [
        entry
        | {
            "update": "append" if entry.get("grows") else "fixed",
            "encoding": {"dtype": entry["dtype"]},
        }
        for entry in data["cache"]
    ]
    outputs = data["outputs"]
    if data["mode"] == "grow":
        # With no axis, an output had either folded rows or none, and format 1 did not say which.
        axes = [o["parts"][-1].get("axis") if o.get("axis") is None else o["axis"] for o in outputs]
        layouts = [{"axis": axis, "periods": None if axis is None else 1} for axis in axes]
        outputs = [o | {"layout": layout} for o, layout in zip(outputs, layouts, strict=True)]
    return data | {"cache": cache, "outputs": outputs}
