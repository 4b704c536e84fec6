"""What a check found."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Outcome:
    passed: bool
    detail: str
    figures: dict[str, object] = field(default_factory=dict)
    """The numbers of `detail`, for JSON."""
