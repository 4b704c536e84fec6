"""Makes an allocation fail before it exhausts the machine, so that the check can say so."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SHARE_OF_FREE_MEMORY = 0.7


def spare_bytes() -> int | None:
    """What a child may take. Only Linux needs a limit: it grants memory that it lacks."""
    if sys.platform != "linux":
        return None
    try:
        _field("/proc/self/status", "VmData:")  # Some sandboxes lack what the limit rests on.
        free = 1024 * _field("/proc/meminfo", "MemAvailable:")
    except (OSError, ValueError):
        return None
    for limit, usage, used in (
        ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
        ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "rss"),
    ):
        with suppress(OSError, ValueError):  # No container, or one with no limit.
            free = min(free, int(Path(limit).read_text()) - _field(usage, used))
    return int(_SHARE_OF_FREE_MEMORY * free)


@contextmanager
def bounded_memory(spare: int | None = None) -> Iterator[None]:
    """Let the whole process grow by `spare` bytes at most, by default `spare_bytes()`.

    It is for ortkv's own processes: in the user's it would reach every thread and child.
    """
    if (spare := spare or spare_bytes()) is None:
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = 1024 * _field("/proc/self/status", "VmData:") + spare
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _field(path: str, name: str) -> int:
    words = Path(path).read_text().split()
    return int(words[words.index(name) + 1])
