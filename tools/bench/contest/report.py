"""The table and the chart."""

from __future__ import annotations

from pathlib import Path
from statistics import median
from typing import Any

from tools import measure

Result = dict[str, Any]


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
        "error",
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
            f"{row['error']:.0e}" if row["error"] else "0",
        ]
        rows.append(cells)
    limits = f"{result['gflops']:.0f} GFLOP/s and {result['bandwidth']:.0f} GB/s"
    counts = f"{result['rounds']} rounds; a whole job has {result['chunks'] * steps} {unit}s"
    footer = f"Limits: {limits} on {result['threads']} threads. {counts}."
    return f"### {result['title']}\n\n{measure.table(header, rows)}\n\n{footer}\n"


def chart(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    heights = [len(result["contenders"]) + 1 for result in results]
    figure = Figure(figsize=(7.5, 0.27 * sum(heights) + 0.6), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False, height_ratios=heights)[:, 0]
    for axes, result in zip(panels, results, strict=True):
        names = list(result["contenders"])
        ratios = [median(speed_ups(result, name, "chunk")) for name in names]
        colours = ["#1769aa" if name == "ortkv" else "#b0bec5" for name in names]
        axes.bar_label(axes.barh(names, ratios, color=colours), fmt="%.2f", padding=3, fontsize=8)
        axes.set_title(f"{result['title']}: speed over {result['baseline']}", loc="left", size=9)
        axes.set(xticks=[], xlim=(0, 1.12 * max(ratios)))
        axes.tick_params(labelsize=8, length=0)
        axes.invert_yaxis()
        axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)
