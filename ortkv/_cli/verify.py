"""`ortkv verify`"""

from typing import Any

import click

import ortkv
from ortkv._cli import options, terminal

_device = click.option(
    "--device",
    "providers",
    type=click.Choice(["cpu", "cuda", "webgpu"]),
    default="cpu",
    show_default=True,
    help="Where the bundle runs.",
)


@click.command("verify")
@click.argument("bundle")
@options.draws("sample")
@options.source
@options.anchors
@options.gathered("opening", _device, options.custom_ops)
@options.as_json
def command(
    bundle: str, source: dict[str, Any], anchors: int | None, opening: dict[str, Any], as_json: bool
) -> None:
    """Compare a bundle with the original MODEL.

    Exits with 1 if they differ, or if they could not be compared. A comparison that passes
    on a GPU is recorded in the bundle.
    """
    from ortkv import _verify
    from ortkv._bundle import compared
    from ortkv._cli import models
    from ortkv_format.loops import loop_of

    loaded, model = ortkv.Bundle.load(bundle), source["model"]
    with (
        models.opened(loaded.manifest.inputs, **source, loop=loop_of(loaded.manifest)) as given,
        terminal.working("Checking"),
    ):
        report = _verify.verify(loaded, given.path, sample=given.feeds, anchors=anchors, **opening)
    if as_json:
        terminal.say_json(report.to_json())
    else:
        terminal.say(report.summary())
    if not report.checked:
        raise ortkv.CheckError(f"{bundle} could not be checked against {model}.")
    if not report.passed:
        raise ortkv.CheckError(f"{bundle} differs from {model}. Is it that model's bundle?")
    if report.provider != compared.CPU:
        try:
            compared.record(loaded, report.to_json())
        except (OSError, ortkv.Error) as error:
            terminal.warn(f"The result could not be recorded in {bundle}: {error}")
