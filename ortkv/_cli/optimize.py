"""`ortkv optimize`"""

from pathlib import Path
from typing import Any, get_args

import click

import ortkv
from ortkv._cli import explain, options, terminal
from ortkv_format.manifest import Precision


@click.command("optimize")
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
@options.draws("sample")
@options.source
@options.anchors
@click.option(
    "--target",
    metavar="NAME",
    help="onnxruntime, for its CPU provider; cuda; or portable, which keeps to standard operators "
    "for other runtimes. Default: cuda with --device cuda or a 16-bit float --precision, "
    "and else the first.",
)
@click.option(
    "--precision",
    type=click.Choice(get_args(Precision)),
    help="Lossy: compute in integers, or for the target cuda in 16 bits. The check measures the "
    "error.",
)
@click.option(
    "--max-error",
    type=float,
    metavar="E",
    help="Lossy: take the fastest precisions that keep each output of --sample within this "
    "relative L2 error.",
)
@options.device
@click.option("--no-check", is_flag=True, help="Do not compare the bundle with the original.")
@click.option("--dump", metavar="DIR", help="Write each stage of the compiler there.")
@options.custom_ops
def command(source: dict[str, Any], output: str | None, no_check: bool, **settings: Any) -> None:
    """Compile a model into a bundle that has a cache.

    MODEL is an ONNX file, or a SOURCE as for `ortkv export`. Nothing is written if the bundle
    differs from the original. With no --query, --split or --grow, lists what each would save,
    unless the model keeps its own cache, as in past_key_values. That needs no role.
    """
    from ortkv._api.lossy import check_budget
    from ortkv._api.optimize import check_dump, choose_target
    from ortkv._bundle.folder import add_to_report, check_destination
    from ortkv._cli import models
    from ortkv._jobs.files.ranges import measure_ranges
    from ortkv._jobs.rates import REPORT_KEY
    from ortkv_passes import own_loop

    model, roles = Path(source["model"]), {r: settings[r] for r in ("query", "split", "grow")}
    if output is not None:
        check_destination(output, model if model.is_file() else None)
    elif any(roles.values()):
        raise click.UsageError("Name the bundle's folder with -o BUNDLE.")
    target = choose_target(settings["target"], settings["precision"], settings["providers"])
    check_budget(settings["max_error"], target, has_sample=bool(source["sample"]))
    if settings["dump"] is not None:
        check_dump(Path(settings["dump"]), output)
    # The compiler finds such a loop too. Here it only changes what must be given.
    is_open = not (roles["query"] or roles["split"]) and (source["sample"] or not roles["grow"])
    loop = own_loop(model, settings["custom_ops"]) if is_open and model.is_file() else None
    if loop and loop.new_rows and output is None:
        terminal.say(
            f"The model keeps its own cache, in inputs such as {loop.pasts[0].name!r}, so it needs "
            "no role. Name the bundle's folder with -o BUNDLE."
        )
        return
    with models.opened(
        None, **source, grow=roles["grow"], split=roles["split"], loop=loop
    ) as given:
        path, feeds, exported = given.path, given.feeds, given.exported
        if exported and not any(roles.values()):
            roles = {role: getattr(exported.roles, role) for role in roles}
        if output is None or not (loop or any(roles.values())):
            _list_choices(path, feeds)
            if output is None:
                return
            raise ortkv.Error("Nothing was written. Say which inputs change, with an option above.")
        with terminal.working("Compiling" if no_check else "Compiling and checking"):
            bundle = ortkv.optimize(path, sample=feeds, check=not no_check, **settings | roles)
    if source["sample"] and feeds:
        add_to_report(bundle, ranges=measure_ranges(feeds))
    if given.rates:
        add_to_report(bundle, **{REPORT_KEY: given.rates})
    if exported:
        add_to_report(bundle, export_notes=exported.notes)
    bundle.save(output)
    terminal.say(f"Wrote {output} ({terminal.size(bundle.nbytes)}).")
    explain.summarise(bundle.manifest)


def _list_choices(path: Path, sample: dict[str, Any] | None) -> None:
    from ortkv_passes import CompileError, survey

    try:
        with terminal.working("Trying each input"):
            choices = survey(path, sample=sample)
    except CompileError as error:
        raise ortkv.Error(str(error)) from error
    terminal.say("The inputs, and the share of each call's work that each choice would save:")
    rows = [
        (c["name"], c["dtype"], terminal.shape(c["shape"]), c["option"], _share(c["saved_share"]))
        for c in choices
    ]
    terminal.say_table(["input", "type", "shape", "option", "saves"], rows)
    for note in dict.fromkeys(c["note"] for c in choices if c["note"]):
        terminal.say(f"Note: {note}")
    if best := next((c for c in choices if c["suggested"]), None):
        terminal.say(f"Suggested: {best['option']}, which saves {_share(best['saved_share'])}.")
    else:
        terminal.say("None of these saves much, so none is suggested.")
    terminal.say("Name every input that changes between calls.")


def _share(share: float | None) -> str:
    return "unknown" if share is None else f"{share:.0%}"
