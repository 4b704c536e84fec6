"""The most of a model that can be in 16 bits within an error, for the target `cuda`.

Nothing is timed, since the GPU may be elsewhere: a layer is taken to gain by its operations.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ortkv._bundle.folder import Kind, add_to_report
from ortkv._precision.rows import Division, Rows
from ortkv._precision.search import AIM, Choice, confirmed, ranked
from ortkv._runtime.ort.options import Opener
from ortkv._runtime.parts import by_part
from ortkv._runtime.session import ExactSession

_SECONDS = 60.0


def fastest_in_halves(
    bundle: Kind,
    compiled: Callable[[Choice | str], Kind],
    sample: Division,
    max_error: float,
    opener: Opener,
) -> Kind | str:
    """`compiled` gives the model in a precision, or in one for each layer. A text says why not."""

    def answers(candidate: Kind, rows: Rows) -> dict[str, Any]:
        session = ExactSession(by_part(candidate), _opener=opener)
        return rows.call(session, session.prime(sample.anchors), {})()

    def errors(rows: Rows, expected: dict[str, Any], choice: Choice) -> np.ndarray:
        return rows.errors(lambda: answers(compiled(choice) if choice else bundle, rows), expected)

    choosing, confirming = (
        partial(errors, rows, answers(bundle, rows))
        for rows in (sample.choosing, sample.confirming)
    )
    # float16 is as fast as bfloat16 and 8 times as exact, so that is for layers that overflow.
    layers = compiled("bfloat16").manifest.report["layer_flops"]
    choices = [{}, dict.fromkeys(layers, "float16")]
    if not choosing(choices[1]).max(initial=0) <= AIM * max_error:
        gains = {n: dict.fromkeys(("float16", "bfloat16"), work + 1) for n, work in layers.items()}
        choices = ranked(gains, choosing, AIM * max_error, _SECONDS)
    index, error = confirmed(choices, choosing, confirming, max_error)
    if not choices[index]:
        return "no layer is within it in 16 bits"
    converted = compiled(choices[index])
    add_to_report(converted, search={"error": error, "rows": sample.confirming.description})
    return converted
