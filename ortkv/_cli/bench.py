"""`ortkv bench`"""

import dataclasses

import click

import ortkv
from ortkv._cli import options, terminal


@click.command()
@click.argument("bundle")
@click.argument("model")
@options.sample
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
@options.device
@options.threads
@options.custom_ops
@options.trust_remote_code
@options.decimal
@options.as_json
def bench(
    bundle: str,
    model: str,
    sample: tuple[str, ...],
    anchors: int | None,
    lengths: dict[str, int],
    seconds: float,
    device: str,
    threads: int | None,
    custom_ops: tuple[str, ...],
    trust_remote_code: bool,
    decimal: str | None,
    as_json: bool,
) -> None:
    """Time a bundle and the original MODEL side by side."""
    from ortkv._cli import models, timing
    from ortkv._verify.inputs import divided_sample
    from ortkv._verify.memory import bounded_memory
    from ortkv._verify.original import Original, RejectedError

    session = ortkv.Session(bundle, device, threads, custom_ops=custom_ops)
    manifest = session.bundle.to_json()
    _check_symbols(lengths, session, bool(sample))
    with models.opened(model, trust_remote_code) as (path, exported), bounded_memory():
        feeds = models.read_sample(sample, manifest["inputs"], exported, decimal)
        original = Original(path, custom_ops, providers=session.get_providers(), threads=threads)
        original.require_names_of(session.manifest)
        with terminal.working("Timing"):
            if feeds is None or lengths:
                times = timing.time_invented(session, original, lengths, seconds)
            else:
                pair = divided_sample(session.manifest, feeds, anchors)
                try:
                    times = timing.time_calls(session, original, pair, seconds)
                except RejectedError as error:
                    raise ortkv.Error(f"The original fails on the sample: {error}") from error
    if as_json:
        terminal.say_json(dataclasses.asdict(times) | {"speedup": times.speedup})
        return
    grows = session.manifest.mode == "grow"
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


def _check_symbols(lengths: dict[str, int], session: "ortkv.Session", has_sample: bool) -> None:
    from ortkv._errors import listing, suggestion
    from ortkv_format.shapes import symbols_in

    if lengths and has_sample:
        raise click.UsageError("--length is for invented inputs, so it cannot go with --sample.")
    shapes = [s for e in session.manifest.inputs for s in (e.prime_shape, e.query_shape) if s]
    symbols = sorted(symbols_in(length for shape in shapes for length in shape))
    for name in lengths.keys() - set(symbols):
        raise ortkv.Error(
            f"There is no length {name!r}.{suggestion(name, symbols)} Expected {listing(symbols)}."
        )
