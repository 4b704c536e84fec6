"""Options that several commands share."""

import click

sample = click.option(
    "--sample",
    multiple=True,
    metavar="INPUTS",
    help="Valid values for the model's inputs: an .npz file, or NAME=FILE for each.",
)
anchors = click.option(
    "--anchors",
    type=click.IntRange(0),
    metavar="N",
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
    "--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True
)
threads = click.option(
    "--threads", type=click.IntRange(1), metavar="N", help="CPU threads. Default: one a core."
)
decimal = click.option(
    "--decimal",
    type=click.Choice(["point", "comma"]),
    callback=lambda _context, _option, mark: {"point": ".", "comma": ","}.get(mark),
    help="The decimal mark in CSV inputs, where a file leaves it ambiguous.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def parse_counts(_context: object, _option: object, texts: tuple[str, ...]) -> dict[str, int]:
    counts = {}
    for text in texts:
        name, _, count = text.rpartition("=")
        if not name or not count.isdecimal() or int(count) == 0:
            raise click.BadParameter(f"{text!r} is not a name, then =, then a number from 1 up.")
        counts[name] = int(count)
    return counts
