"""How long each step of a child may take."""

import math
import os
from dataclasses import dataclass

from ortkv._bundle.folder import BundleFolder
from ortkv._errors import Error

_SECONDS = 3.0
_SLOWEST_FLOPS = 2e8  # A second's worth, well below any machine's.
_SLOWEST_BYTES = 1e6
_PATIENCE = 40


@dataclass(frozen=True)
class TimeLimits:
    invented: float
    """For the original on values that it may never finish with, such as a negative step size."""

    @property
    def trusted(self) -> float:
        """For what should finish: loading, the user's own sample, and the bundle."""
        return _PATIENCE * self.invented


def flops_of(bundle: BundleFolder) -> float:
    """The original's work in one call, as the compiler counted it."""
    report = bundle.manifest.report
    return (report.get("work") or report.get("flops") or {}).get("original") or 0


def time_limits(bundle: BundleFolder) -> TimeLimits:
    """By the model's size, unless ORTKV_CHECK_SECONDS says otherwise."""
    if not (text := os.environ.get("ORTKV_CHECK_SECONDS")):
        work = flops_of(bundle) / _SLOWEST_FLOPS + bundle.nbytes / _SLOWEST_BYTES
        return TimeLimits(_SECONDS + math.floor(work))
    try:
        if float(text) > 0:
            return TimeLimits(float(text))
    except ValueError:
        pass
    raise Error(f"ORTKV_CHECK_SECONDS must be a positive number, not {text!r}.")
