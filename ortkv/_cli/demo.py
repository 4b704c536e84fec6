"""`ortkv demo`"""

import shlex
import time
from pathlib import Path

import click

import ortkv
from ortkv._cli import explain, options, terminal

_CHUNK = 1024
_COMPARED_CHUNKS = 4


@click.command("demo")
@click.argument("folder", default="ortkv-demo", metavar="[DIR]", type=click.Path(path_type=Path))
@options.count(
    "--columns",
    type=click.IntRange(64),
    default=480,
    show_default=True,
    help="The width of the grid of queries.",
)
@options.device
def command(folder: Path, columns: int, providers: str) -> None:
    """Compile a small flow model, evaluate a large field and draw it.

    Writes the model, its inputs, its bundle and a picture to DIR, by default ortkv-demo.
    """
    import numpy as np

    from ortkv._apps.demo import flow, picture
    from ortkv._bundle.atomic import atomic_file
    from ortkv._bundle.folder import add_to_report, check_destination
    from ortkv._cli.timing import time_calls
    from ortkv._jobs.files import outputs
    from ortkv._jobs.files.ranges import measure_ranges
    from ortkv._verify.compare import FLOAT_TOLERANCE, compare
    from ortkv._verify.original import Original

    model, inputs, bundle_folder, image = (
        folder / name for name in ("flow.onnx", "flow-inputs.npz", "flow-bundle", "flow.png")
    )
    check_destination(bundle_folder)
    body = flow.Body()
    sample = flow.sample_feeds(body, queries=_CHUNK)
    with terminal.working("Compiling and checking a small AB-UPT that was exported with no cache"):
        bundle = ortkv.optimize(
            flow.MODEL, query=flow.QUERIES, sample=sample, target=None, providers=providers
        )
    session = ortkv.Session(bundle, providers)
    add_to_report(bundle, ranges=measure_ranges(sample))
    bundle.save(bundle_folder)
    explain.summarise(bundle.manifest)

    plane = flow.Plane(body, columns)
    anchors, queries = session.partition(sample)
    field = queries | {"volume_queries": plane.points}
    points = plane.points.shape[1]
    started = time.perf_counter()
    cache = session.prime(anchors)
    with terminal.progress(points + _CHUNK) as show:
        results = session.query(cache, field, _CHUNK, progress=lambda done, _: show(done))
    elapsed = time.perf_counter() - started

    original = Original(flow.MODEL, providers=session.get_providers())
    with terminal.working("Timing the original graph, and comparing with it"):
        times = time_calls(session, original, (anchors, queries), seconds=2)
        rows = np.linspace(0, points - 1, _COMPARED_CHUNKS * _CHUNK).astype(int)
        expected = original.run(sample | {"volume_queries": plane.points[:, rows]})
    compared = results | {"velocity": results["velocity"][:, rows]}
    error = max(compare(compared[name], expected[name], FLOAT_TOLERANCE).error for name in expected)
    exact = flow.exact_outputs(body, field)
    physics = (f"{name} {flow.relative_l2(results[name], exact[name]):.2%}" for name in exact)
    terminal.say(
        f"\nEvaluated {points:,} points of the field in {terminal.duration(elapsed)}.\n"
        f"Speed-up: {times.speedup:.1f}x. A chunk of {_CHUNK} queries a domain takes "
        f"{terminal.duration(times.query)}; uncached, {terminal.duration(times.original)}.\n"
        f"Error against the original graph: {error:.1e}, at {len(rows):,} points and the surface.\n"
        f"Error against the analytic solution (relative L2): {', '.join(physics)}."
    )
    if error > FLOAT_TOLERANCE:
        raise ortkv.CheckError(f"The error against the original graph is over {FLOAT_TOLERANCE}.")

    caption = f"{points:,} query points, {times.speedup:.1f} times as fast as with no cache"
    with atomic_file(image) as staged:
        picture.draw_flow(plane, results["velocity"], caption).save(staged)
    with atomic_file(model) as staged:
        staged.write_bytes(flow.MODEL.read_bytes())
    outputs.write_arrays(inputs, sample)
    run = ["ortkv", "run", bundle_folder, inputs, "-o", folder / "outputs.npz"]
    terminal.say(
        f"\nPicture: {image}\nTry next:\n  ortkv explain {shlex.quote(str(bundle_folder))}\n"
        f"  {shlex.join(map(str, run))}"
    )
