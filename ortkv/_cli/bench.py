"""`ortkv bench`"""

import dataclasses
from typing import Any

import click

import ortkv
from ortkv._cli import options, terminal


@click.command("bench")
@click.argument("bundle")
@options.source
@options.anchors
@click.option(
    "--length",
    "lengths",
    multiple=True,
    callback=options.parse_counts,
    metavar="SYMBOL=N",
    help="A length of the invented inputs. `ortkv explain` shows the symbols.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    default=5,
    show_default=True,
    metavar="S",
    help="How long to measure, in at least three rounds.",
)
@options.opening
@options.as_json
def command(
    bundle: str,
    source: dict[str, Any],
    anchors: int | None,
    lengths: dict[str, int],
    seconds: float,
    opening: dict[str, Any],
    as_json: bool,
) -> None:
    """Time a bundle and the original MODEL side by side."""
    from ortkv._cli import models, timing
    from ortkv._runtime.ort.providers import normalise
    from ortkv._verify.inputs import divided_sample
    from ortkv._verify.memory import bounded_memory
    from ortkv._verify.original import Original, RejectedError
    from ortkv_format.pairs import is_sequence

    if lengths and source["sample"]:
        raise click.UsageError("--length is for invented inputs, so it cannot go with --sample.")
    session = ortkv.Session(bundle, **opening)
    manifest = session.manifest
    terminal.note_target(manifest.target, opening["providers"])
    timing.check_symbols(lengths, manifest.inputs)
    with models.opened(manifest.inputs, **source) as (path, feeds, _), bounded_memory():
        opening["providers"] = normalise(session.get_providers(), None)  # TF32 off, as ours
        original = Original(path, **opening)
        original.require_names_of(manifest)
        with terminal.working("Timing"):
            if feeds is None or lengths:
                times = timing.time_invented(session, original, lengths, seconds)
            else:
                pair = divided_sample(manifest, feeds, anchors)
                try:
                    times = timing.time_calls(session, original, pair, seconds)
                except RejectedError as error:
                    raise ortkv.Error(f"The original fails on the sample: {error}") from error
    if as_json:
        terminal.say_json(dataclasses.asdict(times) | {"speedup": times.speedup})
        return
    grows = is_sequence(manifest.inputs)
    shapes = (f"{name!r} {terminal.shape(shape)}" for name, shape in times.shapes.items())
    terminal.say(f"Inputs: {', '.join(shapes)}")
    terminal.say_table(
        ["call", f"median of {times.rounds}"],
        [
            ("original", terminal.duration(times.original)),
            ("prime and prefill, once" if grows else "prime, once", terminal.duration(times.prime)),
            ("step of one row" if grows else "query", terminal.duration(times.query)),
        ],
    )
    terminal.say(
        f"Speed-up: {times.speedup:.2f}x, with a cache of {terminal.size(times.cache_bytes)}."
    )
