"""A stream's step beside tract's, on one thread; or its state, memory and step over an hour.

python -m tools.bench.streams [MODEL.onnx[:ROWS] ...] [--seconds S]
python -m tools.bench.streams --hour [MODEL.onnx[:ROWS] ...] [--rate HZ]

A model has one input, whose last axis of no fixed length is time. ROWS are those of a step.
The default is a WaveNet. Prints the tables of docs/streams.md.
"""

import argparse
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
import psutil

import ortkv
from tools.graphs import oracle
from tools.graphs.build import parse
from tools.measure import processor, table_of

Step = Callable[[np.ndarray], np.ndarray]
SAMPLES, STEPS_IN_A_TURN, TAIL, MINUTES = 160, 20, 8, (1, 10, 30, 60)


def wavenet(channels: int, layers: int = 8) -> onnx.ModelProto:
    """Gated causal convolutions, whose dilation doubles in each layer."""
    shapes = {"lift": (channels, 1, 1), "lower": (1, channels, 1)}
    lines, pads = ["h0 = Conv(x, lift, lift_bias)"], {}
    for n in range(layers):
        shapes |= {f"wide{n}": (2 * channels, channels, 3), f"mix{n}": (channels, channels, 1)}
        pads[f"pads{n}"] = [0, 0, 2 << n, 0, 0, 0]
        lines.append(f"""
            p{n} = Pad(h{n}, pads{n})
            c{n} = Conv<dilations=[{1 << n}]>(p{n}, wide{n}, wide{n}_bias)
            a{n}, b{n} = Split<axis=1, num_outputs=2>(c{n})
            t{n} = Tanh(a{n})  s{n} = Sigmoid(b{n})  g{n} = Mul(t{n}, s{n})
            r{n} = Conv(g{n}, mix{n}, mix{n}_bias)  h{n + 1} = Add(h{n}, r{n})""")
    lines.append(f"y = Conv(h{layers}, lower, lower_bias)")
    rng, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        weights[name] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        weights[f"{name}_bias"] = rng.normal(0, 0.1, shape[0]).astype(np.float32)
    text = f"wavenet (float[1,1,T] x) => (float[1,1,T] y) {{ {' '.join(lines)} }}"
    return parse(text, weights | pads, opset=18)


class Subject:
    """By default a step is the fewest periods that hold 160 samples."""

    def __init__(self, label: str, model: onnx.ModelProto, rows: int | None) -> None:
        self.label, self.model = label, model
        (given,) = model.graph.input
        lengths = [n.dim_value for n in given.type.tensor_type.shape.dim]
        self.name, self.axis = given.name, max(i for i, n in enumerate(lengths) if not n)
        bundle = ortkv.optimize(model, grow={self.name: self.axis}, check=False)
        self.session, stream = ortkv.Session(bundle, threads=1), bundle.manifest.stream
        self.output, period = bundle.manifest.outputs[0], stream.period[self.name]
        samples = max(period, *(timing.rows for timing in stream.outputs.values()))
        self.rows = rows or -(-SAMPLES // samples) * period
        self.samples = self.rows * samples // period
        self.shape = [self.rows if i == self.axis else n or 1 for i, n in enumerate(lengths)]
        (entry,), rng = bundle.manifest.inputs, np.random.default_rng(0)
        size = (max(STEPS_IN_A_TURN, 2 * stream.trial[self.name] // self.rows), *self.shape)
        values = rng.integers(entry.index_limit, size=size) if entry.index_limit else None
        self.pieces = list(
            (rng.normal(size=size) if values is None else values).astype(entry.dtype)
        )

    def ours(self, cache: ortkv.Cache) -> Step:
        return lambda x: self.session.step(cache, {self.name: x})[self.output.name]

    def tracts(self) -> Step:
        import tract
        from tract.transform import Pulse

        bare = onnx.ModelProto.FromString(self.model.SerializeToString())
        bare.graph.ClearField("value_info")  # tract would hold the exporter's symbols to its own.
        for value in bare.graph.output:
            value.type.tensor_type.ClearField("shape")
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(bare, path := f"{folder}/model.onnx")
            loaded = tract.onnx().load(path)
        lengths = ["time" if i == self.axis else str(n) for i, n in enumerate(self.shape)]
        kind = self.pieces[0].dtype
        loaded.set_input_fact(0, f"{','.join(lengths)},{kind.kind}{8 * kind.itemsize}")
        loaded.set_output_fact(0, None)
        (pulsed := loaded.into_model()).transform(Pulse(str(self.rows), symbol="time"))
        state = pulsed.into_runnable().spawn_state()
        return lambda x: state.run([x])[0].to_numpy()

    def error(self, step: Step, late: bool = False) -> str:
        """Of a new stream's rows, against the original on twice the input.

        tract gives rows of filler first, and not always as many as it states. So `late` rows are
        put where their last few fit best.
        """
        whole, axis = np.concatenate(2 * self.pieces, self.axis), self.output.layout.axis
        expected = oracle.original(self.model).run(None, {self.name: whole})[0].swapaxes(0, axis)
        found = np.concatenate([step(x) for x in self.pieces], axis).swapaxes(0, axis)
        ends = range(TAIL, len(found) + 1) if late else [len(found)]
        end = min(ends, key=lambda n: np.abs(expected[n - TAIL : n] - found[-TAIL:]).sum())
        return f"{oracle.relative_error(found[-end:], expected[:end]):.0e}"

    def runs_in_tract(self) -> bool:
        """Tried in a child, since a panic in tract ends the process."""

        def attempt() -> None:
            try:
                self.error(self.tracts(), late=True)
            except Exception as error:
                sys.exit(f"tract fails on {self.label}: {' '.join(str(error).split())[:300]}")

        (child := get_context("fork").Process(target=attempt)).start()
        child.join()
        return child.exitcode == 0


def seconds_of(step: Step, piece: np.ndarray) -> float:
    start = time.perf_counter()
    step(piece)
    return time.perf_counter() - start


def beside_tract(subject: Subject, seconds: float) -> dict[str, object]:
    """Median steps. The two take turns of a few steps, so that a busy moment costs both."""
    steps = {"ortkv": subject.ours(cache := subject.session.prime())}
    errors = [subject.error(steps["ortkv"])]
    if subject.runs_in_tract():
        steps["tract"] = subject.tracts()
        errors.append(subject.error(steps["tract"], late=True))
    times: dict[str, list[float]] = {name: [] for name in steps}
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or not times["ortkv"]:
        for name, step in steps.items():
            times[name] += [seconds_of(step, x) for x in subject.pieces[:STEPS_IN_A_TURN]]
    ms = {name: 1000 * np.median(found) for name, found in times.items()}
    return {
        "model": subject.label,
        "samples a step": subject.samples,
        "state, kB": f"{cache.nbytes / 1000:.1f}",
        "ortkv, ms": f"{ms['ortkv']:.3f}",
        "tract, ms": f"{ms['tract']:.3f}" if "tract" in ms else "fails",
        "speed-up": f"{ms['tract'] / ms['ortkv']:.2f}" if "tract" in ms else "",
        "errors": ", ".join(errors),
    }


def over_an_hour(subject: Subject, rate: int) -> list[dict[str, object]]:
    """One stream. Each row has the median step of the minute before it."""
    step, pieces = subject.ours(cache := subject.session.prime()), itertools.cycle(subject.pieces)
    count, rows = -(-60 * rate // subject.samples), []
    for minute in range(1, MINUTES[-1] + 1):
        median = np.median([seconds_of(step, next(pieces)) for _ in range(count)])
        if minute in MINUTES:
            rows.append(
                {
                    "model": subject.label,
                    "minutes": minute,
                    "state, bytes": f"{cache.nbytes:,}",
                    "resident MB": f"{psutil.Process().memory_info().rss / 1e6:.1f}",
                    f"step of {subject.samples}, ms": f"{1000 * median:.3f}",
                }
            )
    return rows


def subject_of(argument: str) -> Subject:
    name, _, rows = argument.rpartition(".onnx")
    path = Path(f"{name}.onnx")
    label = path.parent.name if path.stem == "model" else path.stem
    return Subject(label, onnx.load(path), int(rows[1:]) if rows else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--seconds", type=float, default=3, help="to time each model for")
    parser.add_argument("--hour", action="store_true")
    parser.add_argument("--rate", type=int, default=16000, help="samples a second, for --hour")
    given = parser.parse_args()
    # A narrow one gets through its hour in a minute.
    channels, rows = (8, 640) if given.hour else (32, SAMPLES)
    own = (Subject(f"WaveNet of {n} channels", wavenet(n), rows) for n in [channels])
    subjects = map(subject_of, given.models) if given.models else own
    print(processor())
    if given.hour:
        for subject in subjects:
            print(table_of(over_an_hour(subject, given.rate)))
    else:
        os.environ["RUST_BACKTRACE"] = "0"
        import_module("tract")  # That it is missing is not its failure on a model.
        print(table_of([beside_tract(subject, given.seconds) for subject in subjects]))


if __name__ == "__main__":
    main()
