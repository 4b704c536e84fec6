"""Makes an allocation fail before it exhausts the machine, so that the check can say so."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SHARE_OF_FREE_MEMORY = 0.7
_limit_is_set = threading.Lock()


@contextmanager
def bounded_memory() -> Iterator[None]:
    """Only Linux needs this: it grants memory that it lacks, and then kills a process."""
    if sys.platform != "linux" or not _limit_is_set.acquire(blocking=False):
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    try:
        with suppress(OSError, ValueError):
            limit = 1024 * _field("/proc/self/status", "VmData:") + spare_bytes()
            if soft == resource.RLIM_INFINITY or limit < soft:
                resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
        _limit_is_set.release()


def spare_bytes() -> int:
    free = 1024 * _field("/proc/meminfo", "MemAvailable:")
    for limit, usage, used in (
        ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
        ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "rss"),
    ):
        with suppress(OSError, ValueError):  # No container, or one with no limit.
            free = min(free, int(Path(limit).read_text()) - _field(usage, used))
    return int(_SHARE_OF_FREE_MEMORY * free)


def _field(path: str, name: str) -> int:
    words = Path(path).read_text().split()
    return int(words[words.index(name) + 1])
