"""What the check found."""

import math
from dataclasses import dataclass, field
from typing import Any

from ortkv._bundle.compared import details, device_name
from ortkv._errors import printable
from ortkv._verify.compare import Difference


@dataclass
class Report:
    worst: dict[str, tuple[Difference, str]] = field(default_factory=dict)
    """For each output, its worst difference and the case that gave it."""
    cases: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """Cases where the bundle raised an error and the original did not, or broke its budget."""
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """What was left out and why, each reading on from "Not checked: "."""
    provider: str | None = None
    """The provider that ran the bundle."""
    precision: str | None = None
    """What a lossy bundle was converted to. Only a gross error then fails it."""
    measured: dict[str, Any] | None = None
    """For a lossy bundle: the `inputs` in words, and the relative L2 `errors` on them by output."""
    loop_rows: int = 0
    """The longest sequence on which the original's own loop was run, if it has one."""

    @property
    def checked(self) -> bool:
        return bool(self.worst or self.failures)

    @property
    def passed(self) -> bool:
        """Something was compared, and nothing differs. See `unchecked` for the rest."""
        differences = [difference for difference, _ in self.worst.values()]
        return self.checked and not self.failures and all(d.passed for d in differences)

    def add(self, case: str, differences: dict[str, Difference]) -> None:
        self.cases.append(case)
        for name, difference in differences.items():
            self._keep_worst(name, difference, case)

    def measure(self, inputs: str, errors: dict[str, float]) -> None:
        """Keeps each output's largest error over the ways of calling the bundle."""
        earlier = self.measured["errors"] if self.measured else {}
        largest = {name: max(error, earlier.get(name, 0)) for name, error in errors.items()}
        self.measured = {"inputs": inputs, "errors": earlier | largest}

    def hold_to(self, max_error: float) -> None:
        """Fail if an output's measured error is over it."""
        for name, error in self.measured["errors"].items() if self.measured else ():
            if not error <= max_error:
                self.failures.append(
                    f"On the sample, {name!r} has a relative L2 error of {error:.1e}, "
                    f"over the bundle's max_error of {max_error:g}."
                )

    def extend(self, other: "Report", prefer_measured: bool = False) -> None:
        if other.measured and (prefer_measured or not self.measured):
            self.measured = other.measured
        self.cases += other.cases
        self.loop_rows = max(self.loop_rows, other.loop_rows)
        self.failures += other.failures
        for name, (difference, case) in other.worst.items():
            self._keep_worst(name, difference, case)
        self.notes = list(dict.fromkeys(self.notes + other.notes))
        self.unchecked = list(dict.fromkeys(self.unchecked + other.unchecked))

    def omit(self, text: str) -> None:
        if text not in self.unchecked:
            self.unchecked.append(text)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def summary(self) -> str:
        lines = [self._verdict()]
        for name, (difference, case) in self.worst.items():
            found = f"error {difference.error:.1e}, tolerance {difference.tolerance:.1e}"
            where = "" if difference.passed else f", on {case}"
            if not (self.precision and difference.passed):
                lines.append(f"  {name!r}: {difference.problem or found}{where}")
        lines += [f"  {failure}" for failure in self.failures[:1]]
        lines += details(self.to_json())
        return "\n".join(map(printable, lines))

    def to_json(self) -> dict[str, Any]:
        """`ortkv optimize` stores this, so it must not vary from one run to the next."""
        outputs = [
            {
                "name": name,
                "passed": difference.passed,
                "error": difference.error if math.isfinite(difference.error) else None,
                "tolerance": difference.tolerance,
                "problem": difference.problem or None,
                "case": case,
            }
            for name, (difference, case) in self.worst.items()
        ]
        return {
            "checked": self.checked,
            "passed": self.passed,
            "outputs": outputs,
            "cases": self.cases,
            "failures": self.failures,
            "notes": self.notes,
            "unchecked": self.unchecked,
            "provider": self.provider if self.checked else None,
            "precision": self.precision,
            "measured": self.measured if self.passed else None,
        } | ({"loop_rows": self.loop_rows} if self.loop_rows else {})

    def _keep_worst(self, name: str, difference: Difference, case: str) -> None:
        if name not in self.worst or difference.badness > self.worst[name][0].badness:
            self.worst[name] = difference, case

    def _verdict(self) -> str:
        where = f"on {device_name(self.provider)}"
        count = f"{len(self.cases)} comparison{'s' * (len(self.cases) != 1)} {where}"
        if not self.checked:
            return "Could not be checked against the original."
        if not self.passed:
            return f"Failed: differs from the original {where}."
        if self.precision:
            return f"Lossy: near the original in {count}."
        word = "Partly checked" if self.unchecked else "Passed"
        return f"{word}: equal to the original in {count}."
