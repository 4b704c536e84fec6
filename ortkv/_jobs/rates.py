"""How many rows a second each input and output of a stream has."""

import math
from collections.abc import Iterator, Mapping

from ortkv._errors import Error, listing, suggestion
from ortkv_format.manifest import Manifest, Stream

REPORT_KEY = "sample_rates"
Stated = Mapping[str | None, float]
"""From --rate. With no name, it is for whichever input or output has the most rows."""


def rows_in_period(stream: Stream) -> dict[str, int]:
    return stream.period | {name: timing.rows for name, timing in stream.outputs.items()}


def rates_of(manifest: Manifest, read: Mapping[str, int], stated: Stated) -> dict[str, float]:
    """One rate gives all: from the WAV files that were `read`, `stated`, or else the sample's.

    Empty if none is known.
    """
    if manifest.stream is None:
        if stated:
            raise Error("--rate is for a stream, and this bundle is not one. Leave it out.")
        return {}
    rows = {name: n for name, n in rows_in_period(manifest.stream).items() if n}
    known = [(name, float(rate), "its file") for name, rate in read.items() if name in rows]
    for name, rate in stated.items():
        if name is not None and name not in rows:
            raise Error(
                f"--rate: {name!r} has no rows of time.{suggestion(name, rows)} "
                f"Those that do are {listing(rows)}."
            )
        known.append((name or max(rows, key=rows.__getitem__), rate, "--rate"))
    sampled = manifest.report.get(REPORT_KEY, {}).items()
    known = known or [(name, rate, "the sample") for name, rate in sampled if name in rows][:1]
    if not known:
        return {}
    first, rate, source = known[0]
    rates = {name: rate * n / rows[first] for name, n in rows.items()}
    for name, other, origin in known[1:]:
        if not math.isclose(other, rates[name], rel_tol=1e-6):
            follows = f", which gives {name!r} {rates[name]:g} Hz" * (name != first)
            raise Error(
                f"{first!r} is at {rate:g} Hz by {source}{follows}, but {name!r} is at {other:g} "
                f"Hz by {origin}. ortkv does not resample: convert the file, or correct --rate."
            )
    return rates


def rate_warnings(manifest: Manifest, read: Mapping[str, int]) -> Iterator[str]:
    for name, usual in manifest.report.get(REPORT_KEY, {}).items():
        if read.get(name, usual) != usual:
            yield (
                f"{name!r} is at {read[name]} Hz, and the bundle's sample was at {usual} Hz. "
                "Unless the model takes any rate, resample the file."
            )
