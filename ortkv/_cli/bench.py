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
@options.count("--chunk", help="The rows of a stream's step. Default: about 256 of the fastest.")
@options.rates
@options.opening
@options.as_json
def command(
    bundle: str,
    source: dict[str, Any],
    anchors: int | None,
    lengths: dict[str, int],
    seconds: float,
    chunk: int | None,
    rates: dict[str | None, float],
    opening: dict[str, Any],
    as_json: bool,
) -> None:
    """Time a bundle and the original MODEL side by side."""
    from ortkv._cli import models, stream_timing, stream_words, timing
    from ortkv._jobs.rates import rates_of
    from ortkv._runtime.ort.providers import normalise
    from ortkv._verify.inputs import conformed, divided_sample
    from ortkv._verify.memory import bounded_memory
    from ortkv._verify.original import Original, RejectedError
    from ortkv_format.loops import loop_of
    from ortkv_format.pairs import is_sequence

    if lengths and source["sample"]:
        raise click.UsageError("--length is for invented inputs, so it cannot go with --sample.")
    session = ortkv.Session(bundle, **opening)
    manifest = session.manifest
    terminal.note_target(manifest.target, opening["providers"])
    timing.check_symbols(lengths, manifest.inputs)
    if chunk and not manifest.stream:
        raise click.UsageError("--chunk is a stream's step, and this bundle is not a stream.")
    loop = loop_of(manifest)
    times: timing.Timing | stream_timing.StreamTiming
    with models.opened(manifest.inputs, **source, loop=loop) as given, bounded_memory():
        opening["providers"] = normalise(session.get_providers(), None)  # TF32 off, as ours
        original, feeds = (
            Original(given.path, loop=loop, **opening),
            None if lengths else given.feeds,
        )
        original.require_names_of(manifest)
        known = rates_of(manifest, given.rates, rates)
        try:
            with terminal.working("Timing"):
                if manifest.stream:
                    step = chunk or stream_timing.default_step(manifest.stream)
                    clip = feeds or stream_timing.invented_clip(session, original, lengths, step)
                    clip = conformed(clip, manifest.inputs)
                    times = stream_timing.time_stream(session, original, clip, step, seconds)
                elif feeds is None:
                    times = timing.time_invented(session, original, lengths, seconds)
                else:
                    pair = divided_sample(manifest, feeds, anchors)
                    times = timing.time_calls(session, original, pair, seconds)
        except RejectedError as error:
            raise ortkv.Error(f"The original fails on the sample: {error}") from error
    if isinstance(times, stream_timing.StreamTiming):
        name = next(entry.name for entry in manifest.inputs if entry.role == "grow")
        rate = known.get(name)
        if as_json:
            more = {"rate": rate, "real_time_factor": times.real_time_factor(rate)}
            terminal.say_json(dataclasses.asdict(times) | more)
        else:
            stream_words.say_timing(times, name, rate)
        return
    if as_json:
        terminal.say_json(dataclasses.asdict(times) | {"speedup": times.speedup})
        return
    grows = is_sequence(manifest.inputs)
    shapes = (f"{name!r} {terminal.shape(shape)}" for name, shape in times.shapes.items())
    terminal.say(f"Inputs: {', '.join(shapes)}")
    terminal.say_table(
        ["call", f"median of {times.rounds}"],
        [
            ("original, with no past" if loop else "original", terminal.duration(times.original)),
            ("prime and prefill, once" if grows else "prime, once", terminal.duration(times.prime)),
            ("step of one row" if grows else "query", terminal.duration(times.query)),
        ],
    )
    terminal.say(
        f"Speed-up: {times.speedup:.2f}x, with a cache of {terminal.size(times.cache_bytes)}."
    )
