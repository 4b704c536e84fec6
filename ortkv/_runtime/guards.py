"""Reads a run's guards, and raises if one is false."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ortkv._errors import GuardError, printable
from ortkv._runtime.ort.binding import Binding
from ortkv._runtime.ort.device import Host, Window
from ortkv_format.manifest import Guard

_MOST_DOWNLOADS = 2
_ALIGNMENT = 16


class Guards:
    """Those in `direct` are written straight into flags, and the others come with the results."""

    def __init__(
        self, guards: Sequence[Guard], direct: Collection[str], binding: Binding, device: Host
    ) -> None:
        names = list(dict.fromkeys(guard.name for guard in guards))
        self._guards, self._slots = guards, {name: slot for slot, name in enumerate(names)}
        self._flags = np.zeros(len(names), bool)
        self._fetched = [name for name in names if name not in direct]
        # Many flags on a device share one buffer there, so that they come down in one copy.
        remote = [n for n in names if n in direct and n in binding.graph.made_on_device]
        self._packed = remote if len(remote) > _MOST_DOWNLOADS and device.addressable else []
        if self._packed:
            self._buffer = device.place(np.ones((len(remote), _ALIGNMENT), bool))
        for place, name in enumerate(self._packed):
            address = self._buffer.data_ptr() + place * _ALIGNMENT
            binding.sink(name, Window(device.handle, self._flags.dtype, (), address, self._buffer))
        for name in names:
            if name in direct and name not in self._packed:
                binding.sink(name, self._flags[self._slots[name], ...])

    def check(self, values: dict[str, Any]) -> None:
        flags, slots = self._flags, self._slots
        for name in self._fetched:
            flags[slots[name]] = np.all(values[name])
        if self._packed:
            flags[[slots[name] for name in self._packed]] = self._buffer.numpy()[:, 0]
        if 0 in flags.tobytes():
            raise _broken([guard for guard in self._guards if not flags[slots[guard.name]]])


def _broken(guards: list[Guard]) -> GuardError:
    assumes = printable(guards[0].assumes)
    others = f" ({len(guards) - 1} more failed too)" if len(guards) > 1 else ""
    return GuardError(
        f"These inputs break a guard at node {guards[0].node!r}{others}. The cache assumes: "
        f"{assumes.rstrip('.')}. The cache is unchanged. Session.run would answer uncached."
    )
