"""`ortkv tune`"""

import math
import time
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import ortkv
from ortkv._cli import lossy, options, terminal

if TYPE_CHECKING:
    from ortkv._tune.search import Trial

_DEFAULT_PLOT = Path("tune.png")
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@click.command("tune")
@click.argument("bundle")
@click.argument("inputs", nargs=-1, required=True)
@click.option(
    "--max-error",
    required=True,
    type=click.FloatRange(0),
    metavar="E",
    help="The relative L2 error that the worst output may have: 0.01 is 1%.",
)
@click.option(
    "--keep",
    "keeps",
    multiple=True,
    type=lossy.FRACTION,
    metavar="FRACTION",
    help="A share to try. Default: 0.25, and for the best methods also 0.75 to 0.03.",
)
@click.option("--policy", "policies", multiple=True, metavar="NAME", help="Default: all.")
@options.count("--chunk", help="Query rows to judge and time.")
@click.option(
    "--plot",
    type=click.Path(path_type=Path, dir_okay=False),
    metavar="FILE",
    help=f"A .png, .svg or .pdf file. Default: {_DEFAULT_PLOT}, or none with --json.",
)
@click.option(
    "--store", is_flag=True, help="Store the recommended setting in the bundle. None is fitted."
)
@options.anchors
@options.draws("inputs")
@options.opening
@options.decimal
@options.as_json
def command(
    bundle: str,
    inputs: tuple[str, ...],
    max_error: float,
    keeps: tuple[float, ...],
    policies: tuple[str, ...],
    chunk: int | None,
    plot: Path | None,
    store: bool,
    anchors: int | None,
    opening: dict[str, Any],
    decimal: str | None,
    as_json: bool,
) -> None:
    """Measure lossy caches on your inputs, and recommend one.

    INPUTS are all of the model's inputs, as for `run`.
    """
    from ortkv._compression.compressor import checked
    from ortkv._jobs.files.feeds import read_feeds
    from ortkv._jobs.files.ranges import range_warnings
    from ortkv._runtime.chunks import check_chunk
    from ortkv._runtime.parts import by_part
    from ortkv._tune.search import Search, recommend
    from ortkv._tune.workload import divide
    from ortkv_format.pairs import is_sequence

    if math.isnan(max_error):
        raise click.UsageError("--max-error must be a number from 0 up.")
    loaded = ortkv.Bundle.load(bundle)
    terminal.note_target(loaded.manifest.target, opening["providers"])
    for keep in keeps or [1]:
        for policy in policies or [None]:
            checked(loaded, ortkv.Compression(keep, policy))
    plot = _plot_file(plot, loaded.folder, as_json)
    files = read_feeds(inputs, loaded.manifest.inputs, decimal=decimal)
    for warning in range_warnings(files, loaded.manifest):
        terminal.warn(warning)
    # Part by part, so that the anchors' exact rows do not dilute an output's error.
    session = ortkv.Session(by_part(loaded), **opening)
    check_chunk(session.manifest, chunk)
    with terminal.working("Priming"):
        start = time.perf_counter()
        workload = divide(session, files.feeds, anchors, chunk)
        priming = time.perf_counter() - start
        search = Search(workload, lambda s: terminal.note(f"Trying {lossy.as_options(s)}"))
    trials = sorted(
        search.run(keeps, policies, fit=not store), key=lambda trial: (-trial.nbytes, trial.error)
    )
    if not trials:
        raise ortkv.Error(f"No setting could be tried. {next(iter(search.refused.values()))}")
    for setting, reason in search.refused.items():
        terminal.warn(f"Left out {lossy.as_options(setting)}: {reason}")
    best, exact_bytes = recommend(trials, max_error), workload.exact.nbytes

    if as_json:
        terminal.say_json(
            {
                "lossy": True,
                "judged_on": workload.description,
                "exact": {"bytes": exact_bytes, "seconds": search.exact_seconds},
                "prime_seconds": priming,
                "trials": [_as_json(trial) for trial in trials],
                "recommended": best and _as_json(best),
            }
        )
    else:
        steps = is_sequence(loaded.manifest.inputs)
        call = "step" if steps else "chunk"
        terminal.say(
            f"The exact cache holds {terminal.size(exact_bytes)}. Loading and priming took "
            f"{terminal.duration(priming)}, and a {call} {terminal.duration(search.exact_seconds)}."
            "\nEvery setting below is lossy. Its error is the worst output's, on queries that no "
            f"policy or fit saw: {workload.description}."
        )
        _say_trials(trials, best, call)
        _say_recommendation(trials, best, max_error, call, steps)
    if plot:
        from ortkv._tune.plot import plot as draw

        draw(plot, trials, exact_bytes, max_error, best)
        terminal.note(f"Wrote {plot}.")
    if store and best is None:
        raise ortkv.CheckError("Nothing was stored, since no setting is within --max-error.")
    if store and best:
        loaded.with_compression(best.setting).save(bundle)
        terminal.note(f"Stored it in {bundle}. Caches saved earlier no longer fit that bundle.")


def _plot_file(chosen: Path | None, bundle: Path, as_json: bool) -> Path | None:
    """Checked before the long work."""
    if chosen is None and as_json:
        return None
    path, problem = chosen or _DEFAULT_PLOT, None
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        problem = f"its name must end in one of {', '.join(_PLOT_SUFFIXES)}"
    elif not path.resolve().parent.is_dir():
        problem = "its folder does not exist"
    elif path.resolve().is_relative_to(bundle.resolve()):
        problem = "it is inside the bundle, which owns its folder"
    elif find_spec("matplotlib") is None:
        problem = 'that needs matplotlib, from `pip install ".[plot]"` in a clone of ortkv'
    if problem and chosen:
        raise ortkv.Error(f"Cannot draw {path}: {problem}.")
    if problem:
        terminal.warn(f"{path} will not be drawn: {problem}.")
    return None if problem else path


def _say_trials(trials: "list[Trial]", best: "Trial | None", call: str) -> None:
    header = ["", "keep", "policy", "repair", "merge", "fit", "type", "error", "bytes", "speed-up"]
    terminal.say_table(
        [*header, "compressing", f"{call}s to pay back"],
        [
            (
                "*" * (trial is best),
                f"{setting.keep or 1:g}",
                setting.policy or "",
                *("yes" * bool(on) for on in (setting.repair, setting.merge, setting.fit)),
                setting.stored_type or "",
                _percent(trial.error),
                terminal.size(trial.nbytes),
                f"{trial.speedup:.2f}x",
                terminal.duration(trial.compress_seconds),
                trial.payback or "never",
            )
            for trial in trials
            for setting in [trial.setting]
        ],
    )


def _say_recommendation(
    trials: "list[Trial]", best: "Trial | None", limit: float, call: str, steps: bool
) -> None:
    from ortkv._compression.settings import describe

    if best is None and any(trial.error <= limit for trial in trials):
        terminal.say(
            f"No setting within {_percent(limit)} is smaller than the exact cache. Use that."
        )
        return
    if best is None:
        terminal.say(
            f"No setting is within {_percent(limit)}: the least error is "
            f"{_percent(min(trial.error for trial in trials))}. Use the exact cache."
        )
        return
    gain = "It is no faster than the exact cache, so use it only to save memory"
    if best.payback:
        calls = f"{best.payback} {call}{'s' * (best.payback != 1)}"
        gain = f"It is {best.speedup:.2f} times as fast, and pays for itself after {calls}"
    terminal.say(f"Recommended (*), with an error of {_percent(best.error)}. {gain}.")
    sample = ", sample=queries" * (best.setting.needs_queries and not steps)
    setting = describe(best.setting.to_json()).replace("TwinKV", "ortkv.TwinKV")
    terminal.say(f"  session.prime(anchors, compress=ortkv.{setting}{sample})")
    if not steps:
        terminal.say(f"  ortkv run ... {lossy.as_options(best.setting)}")


def _as_json(trial: "Trial") -> dict[str, Any]:
    return {
        "setting": trial.setting.to_json(),
        "error": trial.error if math.isfinite(trial.error) else None,
        "bytes": trial.nbytes,
        "speedup": trial.speedup,
        "compress_seconds": trial.compress_seconds,
        "payback_calls": trial.payback,
    }


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share < 10 else f"{100 * share:.0f}%"
