"""Brings a manifest of an earlier format up to the current one. The bundle's files stay."""

from typing import Any

Json = dict[str, Any]


def migrated(data: Json) -> Json:
    for step in (_from_format_1,)[max(data["format"], 1) - 1 :]:
        data = step(data)
    return data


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
        layouts = [
            {"axis": o.get("axis"), "periods": None if o.get("axis") is None else 1}
            for o in outputs
        ]
        outputs = [o | {"layout": layout} for o, layout in zip(outputs, layouts, strict=True)]
    return data | {"cache": cache, "outputs": outputs}
