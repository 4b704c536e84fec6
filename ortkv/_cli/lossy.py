"""The options that choose a lossy cache, and the words that say a result is lossy."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import ortkv
from ortkv._cli.options import gathered

if TYPE_CHECKING:
    from ortkv._jobs.files.note import Note

FRACTION = click.FloatRange(0, 1, min_open=True)
options = gathered(
    "compression",
    click.option(
        "--keep",
        type=FRACTION,
        metavar="FRACTION",
        help="Lossy: keep this share of the cached keys and values. See `ortkv tune`.",
    ),
    click.option("--policy", metavar="NAME", help="For --keep: how the keys are chosen."),
    click.option("--repair", is_flag=True, help="For --keep: repair the choice with TwinKV."),
    click.option(
        "--merge/--no-merge", default=None, help="For --keep: merge the others, or drop them."
    ),
    click.option("--fit", is_flag=True, help="For --keep: fit the cache to some of the queries."),
    click.option("--float16", is_flag=True, help="Lossy: store keys and values as float16."),
    click.option("--int8", is_flag=True, help="Lossy: store keys and values as int8."),
    click.option("--stored", is_flag=True, help="Lossy: use the setting that tune stored."),
)


def chosen(
    bundle: "ortkv.Bundle", max_error: float | None, **given: Any
) -> "ortkv.Compression | None":
    """The setting that those options stand for, in a run of this bundle with this --max-error."""
    setting = _setting(bundle, **given)
    if max_error is not None:
        _check_audit(bundle, setting, max_error)
    return setting


def _setting(bundle: "ortkv.Bundle", stored: bool, **given: Any) -> "ortkv.Compression | None":
    refined = given["policy"] is not None or given["repair"] or given["merge"] is not None
    refined = refined or given["fit"]
    asked = given["keep"] is not None or given["float16"] or given["int8"]
    if stored and (asked or refined):
        raise click.UsageError("--stored is a whole setting. Leave out the other lossy options.")
    if refined and given["keep"] is None:
        raise click.UsageError("--policy, --repair, --merge and --fit need --keep.")
    if not stored and not asked:
        return None
    from ortkv._compression.compressor import checked
    from ortkv._compression.graph import grows

    setting = checked(bundle, "stored" if stored else ortkv.Compression(**given))
    if all(map(grows, bundle.manifest.attention)):
        raise ortkv.Error(
            "`run` takes a growing sequence as one step, so no cache is held that could shrink. "
            "Compress between steps in Python: session.prime(compress=...)."
        )
    return setting


def as_options(setting: "ortkv.Compression") -> str:
    """The inverse of `chosen`, for the settings that `tune` tries."""
    words = [f"--{setting.stored_type}"] * bool(setting.stored_type)
    if setting.keep is not None:
        words += [f"--keep {setting.keep:g} --policy {setting.policy}"]
        words += ["--repair"] * bool(setting.repair) + [f"--{'no-' * (not setting.merge)}merge"]
    return " ".join(words + ["--fit"] * bool(setting.fit))


def _check_audit(
    bundle: "ortkv.Bundle", setting: "ortkv.Compression | None", max_error: float
) -> None:
    if math.isnan(max_error):
        raise click.UsageError("--max-error must be a number from 0 to 1.")
    if setting is not None:
        raise click.UsageError(
            "--max-error chooses the setting. Leave out the other lossy options."
        )
    if precision := bundle.manifest.precision:
        raise ortkv.Error(
            f"This bundle already computes in {precision}, so it has no exact results to audit "
            "against. Compile it with no --precision or --max-error, or leave out --max-error here."
        )


def notice(note: "Note", output: Path) -> str:
    from ortkv._jobs.files.outputs import WITHOUT_NOTE

    text = f"These results are lossy: they were made with {note.setting}."
    if note.bounds:
        text += f" Their error was measured on {note.measured_on}."
    else:
        text += f" `ortkv {'tune` measures' if note.compression else 'explain` shows'} the error."
    if output.suffix.lower() in WITHOUT_NOTE:
        text += f" A {output.suffix} file has no place to say so."
    return text
