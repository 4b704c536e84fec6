"""A step of a model that keeps its own cache: its own loop in ONNX Runtime, and its bundle.

python -m tools.bench.loops MODEL.onnx [--lengths 128 512 2048] [--threads 1]

The model's loop runs with an IOBinding, and its presents stay in ONNX Runtime. Where
GroupQueryAttention can share one buffer between past and present, that is timed too.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import onnxruntime as ort

import ortkv
from ortkv_format.loops import Loop, loop_of
from ortkv_format.manifest import Manifest
from ortkv_format.pairs import Feeds, join_feeds, sequence_anchors, step_feeds, stream_lengths
from ortkv_format.samples import invent_feeds
from tools.graphs.oracle import cpu_session, quiet_options, relative_error
from tools.measure import table_of

STEPS = 24
Step = Callable[[int, int], np.ndarray]  # runs some rows, and gives the first output


class OwnLoop:
    """With a `capacity`, each past and its present are one buffer of so many rows."""

    def __init__(
        self, session: ort.InferenceSession, manifest: Manifest, feeds: Feeds, capacity: int = 0
    ) -> None:
        loop = loop_of(manifest)
        assert loop is not None
        self._session, self._manifest, self._feeds, self._loop = session, manifest, feeds, loop
        self._binding, self._shares = session.io_binding(), bool(capacity)
        first = loop.first_state(feeds)
        for past in loop.pasts:
            empty = first[past.name]
            shape = [n or capacity for n in empty.shape]
            value = ort.OrtValue.ortvalue_from_numpy(np.zeros(shape, empty.dtype))
            self._binding.bind_ortvalue_input(past.name, value)
            if capacity:
                self._binding.bind_ortvalue_output(past.present, value)
        self._fresh = [manifest.outputs[0].name] + [p.present for p in loop.pasts if not capacity]

    def __call__(self, start: int, end: int) -> np.ndarray:
        binding, loop, inputs = self._binding, self._loop, self._manifest.inputs
        given = self._feeds | step_feeds(inputs, self._feeds, start, end)
        given |= {n: self._feeds[n].take(range(end), axis) for n, axis in loop.so_far.items()}
        for name, array in (given | loop.switched(later=start > 0)).items():
            binding.bind_cpu_input(name, array)
        for name in self._fresh:
            binding.bind_output(name)
        self._session.run_with_iobinding(binding)
        results = binding.get_outputs()
        if self._shares:
            return np.asarray(results[-1].numpy())
        for past, present in zip(loop.pasts, results[1:], strict=True):
            if start == 0 or not past.made_once:
                binding.bind_ortvalue_input(past.name, present)
        return np.asarray(results[0].numpy())


def stepper(session: ortkv.Session, feeds: Feeds) -> Step:
    inputs, name = session.manifest.inputs, session.manifest.outputs[0].name
    cache = session.prime(sequence_anchors(inputs, feeds))
    return lambda *rows: session.step(cache, step_feeds(inputs, feeds, *rows), last=True)[name]


def invented(manifest: Manifest, loop: Loop, rows: int) -> Feeds:
    """One sequence with no padding. A second input of new rows is taken for their positions."""
    lengths = stream_lengths(manifest.inputs, dict.fromkeys(loop.growing, rows))
    feeds = join_feeds(manifest.inputs, *invent_feeds(manifest.inputs, 0, lengths=lengths))
    feeds |= {name: np.arange(rows)[None] for name in list(loop.new_rows)[1:]}
    return {name: np.ascontiguousarray(array[:1]) for name, array in feeds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512, 2048])
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    ours = ortkv.Session(ortkv.optimize(options.model), threads=options.threads)
    settings = quiet_options(threads=options.threads)
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    theirs, loop = cpu_session(options.model, settings), loop_of(ours.manifest)
    assert loop is not None
    nodes = onnx.load(options.model, load_external_data=False).graph.node
    shares = any(node.op_type == "GroupQueryAttention" for node in nodes)
    clock, lines = time.process_time if options.threads == 1 else time.perf_counter, []
    for length in options.lengths:
        feeds = invented(ours.manifest, loop, length + STEPS)
        own = partial(OwnLoop, theirs, ours.manifest, feeds)
        steps: dict[str, Step] = {"ortkv": stepper(ours, feeds), "own loop": own()}
        steps |= {"shared buffers": own(length + STEPS)} if shares else {}
        seconds: dict[str, list[float]] = {name: [] for name in steps}
        for rows in [(0, length), *((row, row + 1) for row in range(length, length + STEPS))]:
            results = []
            for name, step in steps.items():
                start = clock()
                results.append(step(*rows))
                seconds[name].append(clock() - start)
        line: dict[str, object] = {"rows so far": length}
        medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
        for name, median in medians.items():
            line[f"{name}, ms"] = f"{1e3 * median:.1f} ({median / medians['ortkv']:.2f}x)"
        error = max(relative_error(results[0], other) for other in results[1:])
        lines.append(line | {"error": f"{error:.1e}"})
    print(table_of(lines))


if __name__ == "__main__":
    main()
