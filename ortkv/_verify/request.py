"""What the check's child process is given."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import onnxruntime as ort

from ortkv._runtime.ort.option_copies import plain_copy
from ortkv._runtime.ort.providers import Providers
from ortkv._verify.limits import TimeLimits
from ortkv._verify.original import Model
from ortkv_format.pairs import Pair

THE_BUNDLE = "the bundle"


class Stop(NamedTuple):
    """Why a trial ended a child, and whether that is the bundle's fault."""

    reason: str
    is_failure: bool = False


class CopiedOptions(NamedTuple):
    """Those of a session's options that can be read and that bear on its results."""

    level: int
    threads: int
    deterministic: bool

    @classmethod
    def of(cls, options: Any) -> Self:
        level = int(options.graph_optimization_level)
        return cls(level, options.intra_op_num_threads, options.use_deterministic_compute)

    def restored(self) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel(self.level)
        options.intra_op_num_threads = self.threads
        options.use_deterministic_compute = self.deterministic
        return options


@dataclass(frozen=True)
class Request:
    folder: Path
    manifest: dict[str, Any]
    model: Model
    sample: Pair | None
    custom_ops: list[str]
    options: ort.SessionOptions | CopiedOptions | None
    providers: Providers
    """As they were given, since a plugin's short name loads it."""
    provider: str
    """The full name of the first."""
    limits: TimeLimits
    spare_bytes: int | None
    stops: dict[str, Stop] = field(default_factory=dict)
    """The trials that ended earlier children, by the digest of their feeds."""

    def own_options(self) -> ort.SessionOptions | None:
        """For use in the child, where a change to them does not reach the caller's."""
        if isinstance(self.options, CopiedOptions):
            return self.options.restored()
        if (options := self.options) is not None:
            options.optimized_model_filepath, options.enable_profiling = "", False
        return options

    def options_for_bundle(self) -> ort.SessionOptions | None:
        """The bundle already holds the weights and lengths that they supply."""
        options = self.own_options()
        if not isinstance(self.options, ort.SessionOptions):
            return options
        from ortkv_passes import options_effect

        return plain_copy(options) if options_effect(self.model, options).changes_model else options
