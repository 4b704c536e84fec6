"""The gate for repair, and the protocol's tables."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from tools.measure import table

EVICTED = (30, 50, 70)
CONTROL_LIMIT = 0.01
CALLS = {"fields": 16, "language": 256}
"""The chunks or steps over which a smaller cache must save the time that repair took."""
WORKLOADS = {"fields": ["fields"], "language": ["continuation", "retrieval"]}


def key(method: str, evicted: int, repair: bool) -> str:
    return f"{method}/{evicted}/{'repaired' if repair else 'alone'}"


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / np.sqrt(len(values)))


def gate(gains: np.ndarray, control_loss: float, repair_seconds: float, saved: float) -> str:
    """`gains` pairs the samples. The verdict is "pass", or the first condition that fails."""
    if abs(gains.mean()) <= 2 * standard_error(gains):
        return "no gain"
    if gains.mean() < 0:
        return "worse"
    if control_loss > CONTROL_LIMIT:
        return "control"
    return "pass" if repair_seconds < saved else "slow"


class Results:
    def __init__(self, folder: Path, name: str, samples: int) -> None:
        self.samples = [_read(folder / f"{name}-{number}.json") for number in range(samples)]
        settings = [name for name in self.samples[0] if name.endswith("/repaired")]
        self.methods = list(dict.fromkeys(name.partition("/")[0] for name in settings))

    def values(self, name: str, figure: str = "loss") -> np.ndarray:
        return np.array([sample[name][figure] for sample in self.samples])

    def gains(self, method: str, evicted: int) -> np.ndarray:
        return self.values(key(method, evicted, False)) - self.values(key(method, evicted, True))

    def spread(self, name: str, scale: float) -> str:
        values = scale * self.values(name)
        text = f"{values.mean():#.3g} ± {standard_error(values):#.2g}"
        if "found" in self.samples[0][name]:
            text += f" ({self.values(name, 'found').sum():.0f})"
        return text


def report(folder: Path, family: str, samples: int) -> str:
    costs = _read(folder / f"{family}-costs.json")
    control = Results(folder, f"{family}-control", samples)
    sections = []
    for name in WORKLOADS[family]:
        results = Results(folder, name, samples)
        sections += [f"{name}, {samples} samples", *_quality(family, results, control, costs)]
    first = Results(folder, WORKLOADS[family][0], samples)
    sections += [f"{family}: the control's loss from repair, and repair's work at 50% evicted"]
    sections += [_work(family, first, control, costs), f"{family}: sizes and speed", _speed(costs)]
    sections += [f"Prime {costs['prime']:.2f} s. Peak memory {costs['peak_bytes'] / 1e9:.2f} GB."]
    return "\n\n".join(sections) + "\n"


def _quality(family: str, results: Results, control: Results, costs: dict[str, Any]) -> list[str]:
    scale, rows = 100 if family == "fields" else 1, []
    for method in results.methods:
        cells = [method]
        for evicted in EVICTED:
            saved = CALLS[family] * (costs["call"]["exact"] - costs["call"][f"{evicted}%"])
            verdict = gate(
                results.gains(method, evicted),
                _control_loss(family, control, method, evicted),
                _repair_seconds(costs, method, evicted),
                saved,
            )
            alone, repaired = (results.spread(key(method, evicted, r), scale) for r in (0, 1))
            cells += [alone, f"{repaired}, {verdict}"]
        rows.append(cells)
    if family == "fields":
        fewer = [results.spread(key("fewer anchors", e, False), scale) for e in EVICTED]
        rows.append(["fewer anchors", *(cell for text in fewer for cell in (text, ""))])
    header = ["policy", *(text for e in EVICTED for text in (f"{e}% evicted", "repaired"))]
    others = (f"{name}: {results.spread(name, scale)}" for name in ("exact", "float16"))
    return [table(header, rows), "; ".join(others)]


def _work(family: str, results: Results, control: Results, costs: dict[str, Any]) -> str:
    counts = ("swaps", "orphans", "donors")
    rows = [
        [
            method,
            " / ".join(f"{_control_loss(family, control, method, e):+.1%}" for e in EVICTED),
            *(f"{results.values(key(method, 50, True), count).mean():,.0f}" for count in counts),
            *(f"{1000 * costs['compress'][key(method, 50, r)]:.0f}" for r in (False, True)),
        ]
        for method in results.methods
    ]
    return table(["policy", "control", *counts, "ms alone", "ms repaired"], rows)


def _speed(costs: dict[str, Any]) -> str:
    rows = [
        [name, f"{costs['bytes'][name] / 1e6:.2f}", f"{1000 * seconds:.1f}", f"{1 / seconds:.1f}"]
        for name, seconds in costs["call"].items()
    ]
    return table(["cache", "MB", "ms a call", "calls a second"], rows)


def _control_loss(family: str, control: Results, method: str, evicted: int) -> float:
    """A rise in relative error, or in expected perplexity, which is the exponential of KL's."""
    rise = -control.gains(method, evicted).mean()
    return float(rise if family == "fields" else np.expm1(rise))


def _repair_seconds(costs: dict[str, Any], method: str, evicted: int) -> float:
    alone, repaired = (costs["compress"][key(method, evicted, r)] for r in (False, True))
    return max(repaired - alone, 0)


def _read(path: Path) -> Any:
    return json.loads(path.read_text())
