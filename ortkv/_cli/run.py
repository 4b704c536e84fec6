"""`ortkv run`"""

from pathlib import Path
from typing import Any

import click

import ortkv
from ortkv._cli import lossy, options, terminal


@click.command("run")
@click.argument("bundle")
@click.argument("inputs", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path, readable=False),
    metavar="OUTPUTS",
    help="A folder, or a file: .npz, .npy, .safetensors, .csv, .parquet, .wav, .vtu, .vtp or .vtk.",
)
@options.chunk
@options.rates
@click.option(
    "--bits",
    type=click.Choice(["16", "24", "32"]),
    help="Round a .wav output to integers of this size. Default: float32, which is exact.",
)
@options.opening
@click.option(
    "--cache",
    "cache_file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Load the cache from this file, or save it there if there is none.",
)
@options.audited
@lossy.options
@options.anchors
@options.only
@options.draws("inputs")
@click.option("--restart", is_flag=True, help="Discard an interrupted run; do not resume it.")
@click.option(
    "--ray",
    is_flag=False,
    flag_value="local",
    metavar="[ADDRESS]",
    help="Query on a Ray cluster: auto or HOST:PORT. With no address, start one on this machine.",
)
@options.count("--workers", help="For --ray. Default: all that fit.")
@options.decimal
def command(
    bundle: str,
    inputs: tuple[str, ...],
    output: Path,
    chunk: int | None,
    rates: dict[str | None, float],
    bits: str | None,
    opening: dict[str, Any],
    cache_file: Path | None,
    max_error: float | None,
    anchors: int | None,
    only: tuple[str, ...],
    seed: int,
    restart: bool,
    ray: str | None,
    workers: int | None,
    decimal: str | None,
    compression: dict[str, Any],
) -> None:
    """Prime once, and run all the queries in chunks, or a stream in steps.

    INPUTS are an .npz or .safetensors file, a folder of .npy, or NAME=FILE[:COLUMN,...] for one
    .npy, CSV, Parquet, WAV or mesh file. The same command resumes a run that was interrupted.
    """
    from ortkv._cli.job import Job
    from ortkv._jobs.files.doubts import not_finite
    from ortkv._jobs.files.feeds import read_feeds
    from ortkv._jobs.files.ranges import range_warnings, unchecked_units
    from ortkv._jobs.ray.answers import Cluster

    if workers and not ray:
        raise click.UsageError("--workers needs --ray. For one process, use --threads.")
    cluster = Cluster(ray, workers) if ray else None
    loaded = ortkv.Bundle.load(bundle)
    terminal.note_target(loaded.manifest.target, opening["providers"])
    setting = lossy.chosen(loaded, max_error, **compression)
    primed = cache_file is not None and cache_file.exists()
    entries = loaded.manifest.inputs
    files = read_feeds(inputs, entries, decimal=decimal, primed=primed)
    given = loaded, files, output, only, cache_file, anchors, cluster, setting, max_error, seed
    job = Job(*given, rates, int(bits) if bits else None)
    for warning in range_warnings(files, loaded.manifest):
        terminal.warn(warning)
    if unchecked := unchecked_units(files, loaded.manifest):
        terminal.note(unchecked)
    results = job.run(chunk, restart, **opening)
    for result in results:
        for part in result.parts:
            if found := not_finite(part, masks=True):
                terminal.warn(f"The output {result.name!r} has {found}.")
    sound = results[0].sound if results else None
    terminal.say(f"Wrote {output}{f', at {sound.rate} Hz' if sound else ''}.")
    header = ["output", "type", "shape"]
    rows = [[result.name, result.dtype, terminal.shape(result.shape)] for result in results]
    if note := job.note:
        terminal.say(lossy.notice(note, output))
    if note and note.errors and note.bounds:
        header += ["error", "at most"]
        for row, result in zip(rows, results, strict=True):
            row += [f"{errors[result.name]:.2g}" for errors in (note.errors, note.bounds)]
    terminal.say_table(header, rows)
