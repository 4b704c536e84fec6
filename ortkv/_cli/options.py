"""Options that several commands share."""

import re
from collections.abc import Callable
from functools import partial, reduce, wraps
from inspect import signature
from typing import Any

import click

Decorator = Callable[[Any], Any]


def gathered(into: str, *options: Decorator) -> Decorator:
    """Adds `options` to a command, which gets all their values in one dict, named `into`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def gather(**values: Any) -> None:
            command(**{into: {name: values.pop(name) for name in names}}, **values)

        return add(gather)

    def add(function: Any) -> Any:
        return reduce(lambda decorated, option: option(decorated), reversed(options), function)

    names = [option.name for option in click.command("")(add(lambda: None)).params]
    return decorate


count = partial(click.option, type=click.IntRange(1), metavar="N")
sample = click.option(
    "--sample",
    multiple=True,
    metavar="INPUTS",
    help="Valid values for the model's inputs: an .npz or WAV file, or NAME=FILE for each.",
)
anchors = count(
    "--anchors",
    type=click.IntRange(0),
    help="How many of a split input's rows are anchors, where the graph does not say.",
)
custom_ops = click.option(
    "--custom-ops",
    multiple=True,
    metavar="LIBRARY",
    help="A custom operator library that the model needs.",
)
trust_remote_code = click.option(
    "--trust-remote-code", is_flag=True, help="Let an hf: model run its own code from the hub."
)
device = click.option(
    "--device", "providers", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True
)
threads = count("--threads", help="CPU threads. Default: one a core.")
decimal = click.option(
    "--decimal",
    type=click.Choice(["point", "comma"]),
    callback=lambda _context, _option, mark: {"point": ".", "comma": ","}.get(mark),
    help="The decimal mark in CSV inputs, where a file leaves it ambiguous.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
source = gathered("source", click.argument("model"), sample, trust_remote_code, decimal)
"""The arguments of `models.opened`."""
opening = gathered("opening", device, threads, custom_ops)
"""The arguments of `ortkv.Session`."""


def draws(into: str) -> Decorator:
    """Adds --draw and --seed. The draws join the arguments `into`, as `read_feeds` takes them."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def join(draw: tuple[str, ...], seed: int, **values: Any) -> None:
            from ortkv._jobs.files.draws import Draw

            if draw and not values[into]:
                raise click.UsageError(f"--draw takes rows of the --{into}, and there is none.")
            values[into] += tuple(Draw.parse(text, seed) for text in draw)
            command(**values, **{"seed": seed} if takes_seed else {})

        takes_seed = "seed" in signature(command).parameters
        return _draw(_seed(join))

    return decorate


_draw = click.option(
    "--draw",
    multiple=True,
    metavar="NAME=COUNT[:HOW]",
    help="Use this many random rows of an input. HOW is area or volume to weight them, or "
    "of=INPUT to take rows of that input, or their indices.",
)
_seed = click.option(
    "--seed", type=click.IntRange(0), default=0, metavar="N", help="For the draws."
)
chunk = count("--chunk", help="Query rows at a time, or a stream's step. Default: chosen.")
only = click.option(
    "--only",
    multiple=True,
    metavar="OUTPUT",
    help="Write only this output. Queries that it does not need may be left out.",
)
audited = click.option(
    "--max-error",
    type=click.FloatRange(0, 1),
    metavar="E",
    help="Lossy: run as fast as this relative error allows, and audit the results.",
)


def parse_counts(_context: object, _option: object, texts: tuple[str, ...]) -> dict[str, int]:
    counts = {}
    for text in texts:
        name, _, count = text.rpartition("=")
        if not name or not count.isdecimal() or int(count) == 0:
            raise click.BadParameter(f"{text!r} is not a name, then =, then a number from 1 up.")
        counts[name] = int(count)
    return counts


def _parse_rates(_context: object, _option: object, texts: tuple[str, ...]) -> dict[Any, float]:
    rates = {}
    for text in texts:
        name, _, number = text.rpartition("=")
        if not re.fullmatch(r"\d{1,12}(\.\d+)?", number) or float(number) == 0:
            raise click.BadParameter(f"{text!r} is not a rate in Hz, such as 22050 or audio=16000.")
        rates[name or None] = float(number)
    return rates


rates = click.option(
    "--rate",
    "rates",
    multiple=True,
    callback=_parse_rates,
    metavar="[NAME=]HZ",
    help="Of a stream: the rows a second of that input or output, or of the one that has most.",
)
