"""`ortkv optimize`"""

from pathlib import Path
from typing import Any

import click

import ortkv
from ortkv._cli import explain, options, terminal


@click.command()
@click.argument("model")
@click.option("-o", "--output", metavar="BUNDLE", help="The folder to write.")
@click.option(
    "--query", multiple=True, metavar="NAME[:AXIS]", help="This whole input changes between calls."
)
@click.option(
    "--split",
    multiple=True,
    metavar="NAME:AXIS",
    help="This input's first rows are anchors, and the rest are queries.",
)
@click.option(
    "--grow",
    multiple=True,
    metavar="NAME:AXIS",
    help="Like --split, and each step's rows become anchors. Name every input on that axis.",
)
@options.sample
@options.anchors
@click.option(
    "--target",
    type=click.Choice(["onnxruntime", "portable"]),
    default="onnxruntime",
    show_default=True,
    help="portable keeps to standard operators, for other runtimes.",
)
@click.option("--no-check", is_flag=True, help="Do not compare the bundle with the original.")
@options.custom_ops
@options.trust_remote_code
@options.decimal
def optimize(
    model: str,
    output: str | None,
    query: tuple[str, ...],
    split: tuple[str, ...],
    grow: tuple[str, ...],
    sample: tuple[str, ...],
    anchors: int | None,
    target: str,
    no_check: bool,
    custom_ops: tuple[str, ...],
    trust_remote_code: bool,
    decimal: str | None,
) -> None:
    """Compile a model into a bundle that has a cache.

    MODEL is an ONNX file, or a SOURCE as for `ortkv export`. Nothing is written if the bundle
    differs from the original. With no --query, --split or --grow, lists what each would save.
    """
    from ortkv._bundle.folder import add_to_report, check_destination
    from ortkv._cli import models
    from ortkv._jobs.files.ranges import measure_ranges

    roles: dict[str, Any] = {"query": query, "split": split, "grow": grow}
    if output is not None:
        check_destination(output, Path(model) if Path(model).is_file() else None)
    elif any(roles.values()):
        raise click.UsageError("Name the bundle's folder with -o BUNDLE.")
    with models.opened(model, trust_remote_code) as (path, exported):
        feeds = models.read_sample(sample, models.graph_inputs(path), exported, decimal)
        if exported and not any(roles.values()):
            roles = {role: getattr(exported.roles, role) for role in roles}
        if output is None or not any(roles.values()):
            _list_choices(path, feeds)
            if output is None:
                return
            raise ortkv.Error("Nothing was written. Say which inputs change, with an option above.")
        with terminal.working("Compiling" if no_check else "Compiling and checking"):
            bundle = ortkv.optimize(
                path,
                **roles,
                sample=feeds,
                anchors=anchors,
                target=target,
                check=not no_check,
                custom_ops=custom_ops,
            )
    if sample and feeds:
        add_to_report(bundle, ranges=measure_ranges(feeds))
    if exported:
        add_to_report(bundle, export_notes=exported.notes)
    bundle.save(output)
    terminal.say(f"Wrote {output} ({terminal.size(bundle.nbytes)}).")
    explain.summarise(bundle.to_json())


def _list_choices(path: Path, sample: dict[str, Any] | None) -> None:
    from ortkv_passes import CompileError, survey

    try:
        with terminal.working("Trying each input"):
            choices = survey(path, sample=sample)
    except CompileError as error:
        raise ortkv.Error(str(error)) from error
    terminal.say("The inputs, and the share of each call's work that each choice would save:")
    terminal.say_table(
        ["input", "type", "shape", "option", "saves"],
        [
            (
                c["name"],
                c["dtype"],
                terminal.shape(c["shape"]),
                c["option"],
                _share(c["saved_share"]),
            )
            for c in choices
        ],
    )
    terminal.say("Name every input that changes between calls.")


def _share(share: float | None) -> str:
    return "unknown" if share is None else f"{share:.0%}"
