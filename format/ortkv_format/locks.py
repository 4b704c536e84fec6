"""The one kind of lock in ortkv: re-entrant, and never inherited held by a forked child."""

import os
import sys
import threading
from functools import cached_property
from weakref import WeakSet


class Lock:
    """Use it in a `with` block. In a child, the thread that held it no longer exists.

    So what it guards must be valid at every instant: build aside, and then assign.
    """

    __slots__ = ("__weakref__", "_lock")

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _renew(self) -> None:
        if self._lock.acquire(blocking=False):  # free, or the forking thread's own
            self._lock.release()
        else:
            self._lock = threading.RLock()


_locks: WeakSet[Lock] = WeakSet()


def _renew_all() -> None:
    for lock in _locks:
        lock._renew()
    # Up to Python 3.11, each `cached_property` holds a lock while it computes.
    modules = [module for name, module in sys.modules.items() if name.startswith("ortkv")]
    for kind in (v for module in modules for v in vars(module).values() if isinstance(v, type)):
        for member in vars(kind).values():
            if isinstance(member, cached_property) and "lock" in vars(member):
                vars(member)["lock"] = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_renew_all)
