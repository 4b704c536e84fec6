"""What `optimize` does with `precision` and `max_error`, once the model is compiled."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from ortkv._api.bundle import Bundle
from ortkv._bundle.folder import add_to_report
from ortkv._errors import Error
from ortkv._runtime.ort.options import Opener
from ortkv._runtime.ort.providers import Providers
from ortkv_format.manifest import INTEGERS


def check_budget(max_error: object, target: str, has_sample: bool) -> None:
    """Raise, before any long work, unless an error of that size can be measured and spent."""
    if max_error is None:
        return
    if isinstance(max_error, bool) or not (
        isinstance(max_error, Real) and 0 < float(max_error) < math.inf
    ):
        raise Error(f"`max_error` is a relative error above 0, such as 0.005, not {max_error!r}.")
    if not has_sample:
        raise Error(
            "`max_error` needs real inputs to measure on, since invented ones say nothing of the "
            "error on yours. Pass --sample INPUTS.npz (or sample=)."
        )
    if target == "portable":
        raise Error("The target 'portable' has no faster arithmetic to spend `max_error` on.")


def converted(
    bundle: Bundle,
    compiled: Callable[..., Bundle],
    precision: str | None,
    max_error: float | None,
    providers: Providers,
    **given: Any,
) -> Bundle:
    """The lossy bundle that was asked for, or `bundle` if that is the one.

    `compiled` compiles the model again. `given` has its `sample`, `anchors` and `custom_ops`.
    """
    from ortkv import _precision
    from ortkv._verify.inputs import divided

    found: Bundle | str
    if precision and precision in INTEGERS:
        found = _precision.convert(bundle, _precision.outright(bundle, precision))
        if not found.manifest.precision:
            found = f"it has no float32 layer or attention to compute in {precision}"
    elif precision or max_error is None:
        return bundle
    else:
        manifest = bundle.manifest
        pair = divided(manifest, given["sample"], given["anchors"])
        opener = Opener(providers, custom_ops=given["custom_ops"])
        search = _precision.divide(manifest, pair), float(max_error), opener
        if manifest.target == "cuda":
            found = _precision.fastest_in_halves(bundle, lambda p: compiled(precision=p), *search)
        else:
            found = _precision.fastest_in_integers(bundle, *search)
    if isinstance(found, str):
        allowed = "" if max_error is None else f", although an error of {max_error:g} was allowed"
        notes = [*bundle.manifest.report["notes"], f"The bundle is exact{allowed}: {found}."]
        add_to_report(bundle, notes=notes)
        return bundle
    add_to_report(found, max_error=bundle.manifest.report.get("max_error"))
    return found
