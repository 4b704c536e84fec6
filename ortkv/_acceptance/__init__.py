"""Tries ortkv on a device, with models and inputs of its own, for `ortkv doctor --device`."""

from ortkv._acceptance.device import Device
from ortkv._acceptance.outcome import Outcome
from ortkv._acceptance.suite import checks, outcomes

__all__ = ["Device", "Outcome", "checks", "outcomes"]
