"""What a dry run saw."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_GRID_LIMITS = 2**31 - 1, 65535, 65535


class Event(NamedTuple):
    """One request to CUDA.

    | kind | name |
    |---|---|
    | launch | the kernel, or the function of cuBLAS or cuDNN, whose grid is (1, 1, 1) |
    | copy | upload, download, device or host |
    | wait | device, stream or event |
    | graph | capture or replay |
    | allocate, free, fill | device |
    | pin | host |
    """

    kind: str
    name: str
    device: int
    stream: int  # 0 is the default stream. A copy on it blocks the host.
    bytes: int = 0
    grid: tuple[int, ...] = ()


class Node(NamedTuple):
    op_type: str
    name: str
    provider: str  # "CUDA" or "CPU".


@dataclass
class Phase:
    events: list[Event] = field(default_factory=list)  # In order.
    nodes: list[Node] = field(default_factory=list)  # Those that ran, once for each time.

    def of(self, kind: str, name: str | None = None) -> list[Event]:
        return [e for e in self.events if e.kind == kind and name in (None, e.name)]

    def bytes(self, kind: str, name: str | None = None) -> int:
        """Such as `bytes("copy")`. Allocations are what the arena grew by, not what it reused."""
        return sum(event.bytes for event in self.of(kind, name))

    @property
    def kernels(self) -> Counter[str]:
        return Counter(event.name for event in self.of("launch"))

    @property
    def oversized(self) -> list[Event]:
        """The launches whose grid a GPU would refuse."""
        return [e for e in self.of("launch") if any(map(int.__gt__, e.grid, _GRID_LIMITS))]

    @property
    def memcpy_nodes(self) -> list[Node]:
        return [node for node in self.nodes if node.op_type.startswith("Memcpy")]

    def operators(self, provider: str) -> Counter[str]:
        return Counter(node.op_type for node in self.nodes if node.provider == provider)

    def __str__(self) -> str:
        lines = [f"on {name}: {dict(self.operators(name))}" for name in ("CUDA", "CPU")]
        for (kind, name), count in sorted(Counter(e[:2] for e in self.events).items()):
            size = self.bytes(kind, name)
            lines.append(f"{count:5} {kind} {name}" + (f", {size:,} bytes" if size else ""))
        return "\n".join(lines)


@dataclass
class Trace:
    result: Any  # What the function returned.
    phases: dict[str, Phase]

    def __getitem__(self, name: str) -> Phase:
        return self.phases[name]

    def __str__(self) -> str:
        return "\n".join(f"== {name}\n{phase}" for name, phase in self.phases.items())
