"""`ortkv export`"""

import shlex
from pathlib import Path
from typing import Any

import click

from ortkv._cli import options, terminal


@click.command("export")
@click.argument("source")
@click.option("-o", "--output", required=True, metavar="MODEL.onnx", help="The file to write.")
@click.option("--save-sample", metavar="INPUTS.npz", help="Also write the example inputs.")
@click.option(
    "--exporter",
    type=click.Choice(["dynamo", "torchscript"]),
    help="Use only this one of PyTorch's exporters. Default: each in turn.",
)
@click.option("--position-ids", is_flag=True, help="Give an hf: model's graph that input too.")
@options.trust_remote_code
def command(source: str, output: str, save_sample: str | None, **settings: Any) -> None:
    """Export a PyTorch model to ONNX, with no cache.

    SOURCE is package.module:factory or file.py:factory (returning a module and example inputs),
    a .pt2 file, hf:ORG/NAME, or a built-in model: abupt, abupt-tiny, flow or tabular.
    """
    from ortkv._cli import models
    from ortkv._jobs.files import outputs

    if save_sample:
        outputs.check_destination(Path(save_sample), [], [Path(output)])
    exported = models.export(source, Path(output), **settings)
    terminal.say(f"Wrote {output} with the {exported.exporter} exporter. It matches PyTorch.")
    roles = exported.roles
    command = ["ortkv", "optimize", output, "-o", "BUNDLE"]
    command += [word for name in roles.query for word in ("--query", name)]
    for option, axes in (("--split", roles.split), ("--grow", roles.grow)):
        command += [word for name, axis in axes.items() for word in (option, f"{name}:{axis}")]
    if not (roles.query or roles.split or roles.grow):
        command = command[:3]  # It then lists the choices.
    if save_sample:
        outputs.write_arrays(Path(save_sample), exported.sample)
        command += ["--sample", save_sample]
    terminal.say(f"Next: {shlex.join(command)}")
