"""What the check found."""

import math
from dataclasses import dataclass, field
from typing import Any

from ortkv._errors import printable
from ortkv._verify.compare import Difference


@dataclass
class Report:
    worst: dict[str, tuple[Difference, str]] = field(default_factory=dict)
    """For each output, its worst difference and the case that gave it."""
    cases: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """Cases where the bundle raised an error and the original did not."""
    notes: list[str] = field(default_factory=list)

    @property
    def checked(self) -> bool:
        return bool(self.worst or self.failures)

    @property
    def passed(self) -> bool:
        differences = [difference for difference, _ in self.worst.values()]
        return self.checked and not self.failures and all(d.passed for d in differences)

    def add(self, case: str, differences: dict[str, Difference]) -> None:
        self.cases.append(case)
        for name, difference in differences.items():
            if name not in self.worst or difference.badness > self.worst[name][0].badness:
                self.worst[name] = difference, case

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def summary(self) -> str:
        if not self.checked:
            lines = ["Could not be checked against the original."]
        else:
            passed = f"Passed: equal to the original in {len(self.cases)} comparisons."
            lines = [passed if self.passed else "Failed: differs from the original."]
        for name, (difference, case) in self.worst.items():
            found = f"error {difference.error:.1e}, tolerance {difference.tolerance:.1e}"
            where = "" if difference.passed else f", on {case}"
            lines.append(f"  {name!r}: {difference.problem or found}{where}")
        lines += [f"  {failure}" for failure in self.failures[:1]]
        lines += [f"Note: {text}" for text in self.notes]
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
        }
