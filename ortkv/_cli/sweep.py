"""`ortkv sweep`"""

import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import ortkv
from ortkv._cli import lossy, options, terminal

if TYPE_CHECKING:
    from ortkv._jobs.sweep.forces import Field

_SHOWN = ("case", "status", "cd", "cl", "drag", "lift")


def _direction(_context: object, _option: object, text: str) -> tuple[float, ...]:
    named = {"x": "1,0,0", "y": "0,1,0", "z": "0,0,1"}.get(text.lower().lstrip("+-"))
    with suppress(ValueError):
        vector = [float(entry) for entry in (named or text).split(",")]
        if len(vector) == 3 and 0 < (size := math.hypot(*vector)) < math.inf:
            return tuple(entry / (-size if named and text[0] == "-" else size) for entry in vector)
    raise click.BadParameter(f"{text!r} is not an axis, such as x or -y, or three numbers X,Y,Z.")


_reference = options.gathered(
    "reference",
    click.option("--speed", type=float, metavar="U", help="The free stream's, for coefficients."),
    click.option("--density", type=float, metavar="RHO", help="The free stream's."),
    click.option("--area", type=float, metavar="A", help="The reference area."),
    click.option(
        "--ambient",
        type=float,
        default=0.0,
        metavar="P",
        help="Subtracted from the pressure, in its units. It matters where a surface is open.",
    ),
    click.option(
        "--stresses",
        type=click.Choice(["physical", "kinematic", "coefficient"]),
        default="physical",
        show_default=True,
        help="Whether pressure and shear are as they are, over density, or over dynamic pressure.",
    ),
    click.option(
        "--shear-on",
        type=click.Choice(["body", "fluid"]),
        default="body",
        show_default=True,
        help="What the shear acts on. For OpenFOAM's wallShearStress, it is the fluid.",
    ),
    *(
        click.option(
            f"--{force}-direction",
            default=axis,
            show_default=True,
            callback=_direction,
            metavar="X,Y,Z",
            help=f"Of positive {force}.",
        )
        for force, axis in (("drag", "x"), ("lift", "z"))
    ),
)


@click.command("sweep")
@click.argument("bundle")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("inputs", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    metavar="RESULTS",
    help="The folder for forces.csv and each case's fields.",
)
@click.option("--match", multiple=True, metavar="PATTERN", help="Take only these, such as *.stl.")
@options.draws("inputs")
@click.option("--pressure", metavar="OUTPUT", help="Or a column, as y[0]. Default: pressure.")
@click.option("--shear", metavar="OUTPUT", help="Or three columns, as y[1:4]. Default: shear.")
@_reference
@click.option(
    "--format",
    "kind",
    type=click.Choice(["mesh", "npz", "csv"]),
    default="mesh",
    show_default=True,
    help="Of the fields.",
)
@options.only
@click.option("--restart", is_flag=True, help="Run every case again.")
@options.gathered("running", options.chunk, options.decimal)
@options.opening
@options.audited
@lossy.options
@options.anchors
def command(
    bundle: str,
    folder: Path,
    inputs: tuple[str, ...],
    output: Path,
    match: tuple[str, ...],
    seed: int,
    pressure: str | None,
    shear: str | None,
    reference: dict[str, Any],
    kind: str,
    only: tuple[str, ...],
    restart: bool,
    running: dict[str, Any],
    opening: dict[str, Any],
    max_error: float | None,
    compression: dict[str, Any],
    anchors: int | None,
) -> None:
    """Run every design in FOLDER, and tabulate the forces on them.

    INPUTS are as for `run`, with {} for each case's file or folder, as in queries={}:cells. The
    same command resumes. A case that fails is marked in the table, and the exit status is then 1.
    """
    from ortkv._cli.sweeping import Settings, Sweep
    from ortkv._jobs.audit.plan import Sessions
    from ortkv._jobs.files.feeds import check_names
    from ortkv._jobs.sweep.cases import find_cases
    from ortkv._jobs.sweep.forces import Reference
    from ortkv._jobs.sweep.ledger import TABLE, Ledger, odd_sizes, table
    from ortkv._runtime.chunks import check_chunk

    loaded, values = ortkv.Bundle.load(bundle), Reference(**reference)
    terminal.note_target(loaded.manifest.target, opening["providers"])
    setting = lossy.chosen(loaded, max_error, **compression)
    if not loaded.manifest.stream:
        check_chunk(loaded.manifest, running["chunk"])
    check_names(inputs, [entry.name for entry in loaded.manifest.inputs])
    if output.resolve().is_relative_to(loaded.folder):
        raise ortkv.Error(f"{output} is inside the bundle, which owns its folder. Name another.")
    names = list(only) or [entry.name for entry in loaded.manifest.outputs]
    needed = bool(pressure or shear or values.area)
    fields = _fields(names, pressure, shear, needed)
    settings = Settings(only, anchors, setting, max_error, seed, kind, *fields, needed)
    ledger, cases = Ledger(output), find_cases(folder, inputs, match, output)
    sessions = Sessions(loaded, opening)
    sweep = Sweep(loaded, sessions, inputs, settings, ledger, values, restart, opening, **running)
    records = sweep.run(cases)

    for name, text in odd_sizes(records).items():
        terminal.warn(f"{name}: {text}")
    rows = table(records, values)
    header = [name for name in _SHOWN if any(name in row for row in rows)]
    cells = ([row.get(name, "") for name in header] for row in rows)
    terminal.say_table(
        header, ([c if isinstance(c, str) else f"{c:.5g}" for c in r] for r in cells)
    )
    terminal.say(f"Wrote {output / TABLE}.")
    if failed := [name for name, record in records.items() if record.status != "done"]:
        raise ortkv.CheckError(f"{len(failed)} of {len(cases)} cases failed. The table says why.")
    if "drag" not in header:
        terminal.note("It has no forces: those need --pressure or --shear, on a surface's mesh.")


def _fields(
    outputs: list[str], pressure: str | None, shear: str | None, needed: bool
) -> "tuple[Field | None, Field | None]":
    from ortkv._jobs.sweep.forces import Field

    found = [
        Field.parse(f"--{name}", text or name, outputs) if text or name in outputs else None
        for name, text in (("pressure", pressure), ("shear", shear))
    ]
    if needed and not any(found):
        raise ortkv.Error(f"Say which output is the --pressure: one of {', '.join(outputs)}.")
    for field, name in zip(found, ("pressure", "shear"), strict=True):
        if any(found) and not field:
            terminal.note(f"Note: the forces leave out {name}. Name its output with --{name}.")
    return found[0], found[1]
