"""The table and the chart."""

from __future__ import annotations

import math
from pathlib import Path
from statistics import median
from typing import Any

from tools import measure

Result = dict[str, Any]
_EXACT = 1e-5


def speed_ups(result: Result, name: str, key: str) -> list[float]:
    """Over the baseline, within each round."""
    rows = result["contenders"]
    pairs = zip(rows[result["baseline"]][key], rows[name][key], strict=True)
    return [theirs / ours for theirs, ours in pairs]


def table(result: Result) -> str:
    steps = result["steps"]
    unit = "step" if steps > 1 else "chunk"
    header = [
        "contender",
        f"{unit}, ms",
        "speed-up (range)",
        "prime, s",
        "job, s",
        "peak MB",
        result["measure"] or "largest difference",
    ]
    rows = []
    for name, row in result["contenders"].items():
        ratios, primes = speed_ups(result, name, "chunk"), None not in row["prime"]
        cells = [
            name,
            f"{median(row['chunk']) * 1e3 / steps:.{1 if steps > 1 else 0}f}",
            f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{median(row['prime']):.2f}" if primes else "not run",
            f"{row['whole']:.1f}" if primes else "not run",
            f"{row['memory'] / 1e6:.0f}",
            f"{row['error']:.1e}" if row["error"] else "0",
        ]
        rows.append(cells)
    limits = f"{result['gflops']:.0f} GFLOP/s and {result['bandwidth']:.0f} GB/s"
    counts = f"{result['rounds']} rounds; a whole job has {result['chunks'] * steps} {unit}s"
    footer = f"{result['processor']}: {limits} on {result['threads']} threads. {counts}."
    return f"### {result['title']}\n\n{measure.table(header, rows)}\n\n{footer}\n"


def chart(results: list[Result], path: Path) -> None:
    """Speed against error, for each workload that has lossy contenders."""
    from matplotlib.figure import Figure

    if not (results := [result for result in results if result["measure"]]):
        return
    figure = Figure(figsize=(7.5, 3.9 * len(results)), layout="constrained")
    for axes, result in zip(
        figure.subplots(len(results), squeeze=False)[:, 0], results, strict=True
    ):
        points = {
            name: (max(row["error"], _EXACT), median(speed_ups(result, name, "chunk")))
            for name, row in result["contenders"].items()
        }
        top, last_label = 1.12 * max(speed for _, speed in points.values()), {}
        for name, (error, speed) in sorted(points.items(), key=lambda item: item[1][1]):
            colour = "#1769aa" if name.startswith("ortkv") else "#6b7780"
            crowded = any(
                error < x < 20 * error and abs(y - speed) < 0.03 * top for x, y in points.values()
            )
            # Labels in one column keep a line apart.
            column = round(math.log10(error)), crowded
            last_label[column] = height = max(speed, last_label.get(column, -top) + 0.04 * top)
            place, side = (error / 1.3, "right") if crowded else (error * 1.3, "left")
            axes.plot([error, place], [speed, height], "o-", color=colour, markevery=[0], lw=0.5)
            axes.text(place, height, name, color=colour, size=8, ha=side, va="center")
        axes.set_title(f"{result['title']}, on {result['processor']}", loc="left", size=9)
        largest = max(error for error, _ in points.values())
        axes.set(xscale="log", xlim=(_EXACT / 1.5, 25 * largest), ylim=(0, top))
        axes.set_xlabel(f"{result['measure']} (at the left: {_EXACT:g} or less)", size=8)
        axes.set_ylabel(f"speed over {result['baseline']}", size=8)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
