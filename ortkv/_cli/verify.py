"""`ortkv verify`"""

import click

import ortkv
from ortkv._cli import options, terminal


@click.command()
@click.argument("bundle")
@click.argument("model")
@options.sample
@options.anchors
@options.device
@options.custom_ops
@options.trust_remote_code
@options.decimal
@options.as_json
def verify(
    bundle: str,
    model: str,
    sample: tuple[str, ...],
    anchors: int | None,
    device: str,
    custom_ops: tuple[str, ...],
    trust_remote_code: bool,
    decimal: str | None,
    as_json: bool,
) -> None:
    """Compare a bundle with the original MODEL.

    Exits with 1 if they differ, or if they could not be compared.
    """
    from ortkv import _verify
    from ortkv._cli import models

    session = ortkv.Session(bundle, device, custom_ops=custom_ops)
    with models.opened(model, trust_remote_code) as (path, exported):
        feeds = models.read_sample(sample, session.bundle.to_json()["inputs"], exported, decimal)
        with terminal.working("Checking"):
            report = _verify.verify(
                session, path, sample=feeds, anchors=anchors, custom_ops=custom_ops
            )
    if as_json:
        terminal.say_json(report.to_json())
    else:
        terminal.say(report.summary())
    if not report.checked:
        raise ortkv.CheckError(f"{bundle} could not be checked against {model}.")
    if not report.passed:
        raise ortkv.CheckError(f"{bundle} differs from {model}. Is it that model's bundle?")
