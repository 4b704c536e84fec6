"""Draws each setting's error against its bytes and against its speed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter

from ortkv._bundle.atomic import atomic_file
from ortkv._compression.policies import BUILT_IN
from ortkv._compression.settings import Compression, TwinKV
from ortkv._tune.search import Trial

_MARKERS: dict[str | None, str] = {"float16": "x", "int8": "+"}
_COLOURS = {name: f"C{index}" for index, name in enumerate(BUILT_IN)}
_SMALLEST_ERROR = 1e-7  # The axis is logarithmic.


def plot(
    path: Path, trials: Sequence[Trial], exact_bytes: int, max_error: float, best: Trial | None
) -> None:
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    figure.suptitle("Lossy settings against the exact cache")
    sizes, speeds = figure.subplots(1, 2, sharey=True)
    for trial in trials:
        error = max(trial.error, _SMALLEST_ERROR)
        for axes, x in ((sizes, trial.nbytes), (speeds, trial.speedup)):
            if np.isfinite(error):
                axes.plot(x, error, **_style(trial.setting))
            if trial is best:
                axes.plot(x, error, "o", markersize=18, color="black", fillstyle="none")
    for axes, exact in ((sizes, exact_bytes), (speeds, 1)):
        axes.axhline(max(max_error, _SMALLEST_ERROR), color="crimson", linestyle="--")
        axes.axvline(exact, color="grey", linestyle=":")
        axes.grid(alpha=0.2)
    sizes.set(xlabel="cache", ylabel="relative L2 error of the worst output", yscale="log")
    sizes.set_xlim(left=0)
    sizes.xaxis.set_major_formatter(EngFormatter("B"))
    sizes.locator_params(axis="x", nbins=5)
    sizes.yaxis.set_major_formatter(FuncFormatter(lambda error, _: f"{100 * error:g}%"))
    speeds.set(xlabel="speed-up of a call")
    figure.legend(handles=_legend(trials), loc="outside right center", frameon=False)
    with atomic_file(path) as staged:
        figure.savefig(staged, format=path.suffix[1:].lower(), dpi=130)


def _style(setting: Compression) -> dict[str, Any]:
    method = "D" if setting.fit else "s" if setting.merge else "o"
    return {
        "color": _COLOURS.get(str(setting.policy), "black"),
        "marker": _MARKERS.get(setting.stored_type, method),
        "fillstyle": "none" if setting.repair else "full",
        "linestyle": "",
    }


def _legend(trials: Sequence[Trial]) -> list[Line2D]:
    tried = {trial.setting.policy for trial in trials}
    kinds = {
        "evicted": Compression(1),
        "merged": Compression(1, merge=True),
        "fitted": Compression(1, fit=True),
        "hollow: repaired": Compression(1, repair=TwinKV()),
        "float16": Compression(float16=True),
        "int8": Compression(int8=True),
    }
    return [
        *(Line2D([], [], color=c, linewidth=6, label=n) for n, c in _COLOURS.items() if n in tried),
        *(Line2D([], [], label=label, **_style(setting)) for label, setting in kinds.items()),
        Line2D([], [], color="crimson", linestyle="--", label="--max-error"),
        Line2D([], [], color="grey", linestyle=":", label="exact cache"),
        Line2D([], [], label="recommended", markersize=16, **_style(kinds["hollow: repaired"])),
    ]
