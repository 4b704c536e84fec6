"""What `explain`, `optimize` and `bench` say of a stream."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ortkv._cli.terminal import duration, say, say_table, size

if TYPE_CHECKING:
    from ortkv._cli.stream_timing import StreamTiming
    from ortkv_format.manifest import Manifest


def describe_stream(manifest: "Manifest") -> Iterator[str]:
    from ortkv._jobs.rates import rates_of

    stream = manifest.stream
    assert stream is not None
    first, rates = next(iter(stream.period)), rates_of(manifest, {}, {})

    def rows(count: int, name: str = first) -> str:
        return _rows(count, name, rates.get(name))

    period = " and ".join(_rows(n, name, None) for name, n in stream.period.items())
    yield f"Stream: a step takes any number of rows. For each {period.removeprefix('1 ')}:"
    for name, timing in stream.outputs.items():
        rate = f" ({rates[name]:g} Hz)" if name in rates else ""
        delay = f"a delay of {rows(timing.delay)}" if timing.delay else "no delay"
        yield f"  {name!r} gets {timing.rows:,} row{'s' * (timing.rows != 1)}{rate}, with {delay}."
    if stream.shortest and stream.shortest[first] > 1:
        least = " and ".join(rows(n, name) for name, n in stream.shortest.items())
        yield f"Start: the model needs {least}, and the first rows may wait for those."
    sizes = list(manifest.report.get("cache_bytes", {}).values())
    bounded, count, growing = size(sum(filter(None, sizes))), len(sizes), sizes.count(None)
    more = f", and {growing} that grow{'s' * (growing == 1)} without bound" * bool(growing)
    count -= growing
    yield f"State: at most {bounded} in {count} tensor{'s' * (count != 1)}{more}."


def say_timing(times: "StreamTiming", name: str, rate: float | None) -> None:
    say(f"Clip: {_rows(times.rows, name, rate)}, in steps of {_rows(times.step_rows, name, rate)}.")
    calls = {
        f"step, median of {times.steps:,}": times.step,
        "step, 99th percentile": times.step_p99,
        "step, slowest": times.step_slowest,
        f"first output, after {_rows(times.first_output_rows, name, rate)}": times.first_output,
        "whole clip, streamed": times.streamed,
        "whole clip, the original": times.original,
    }
    say_table(["call", "time"], [(call, duration(seconds)) for call, seconds in calls.items()])
    if rate is None:
        say("For the real-time factor, give the sample rate as --rate HZ.")
    else:
        say(
            f"Real-time factor: {times.real_time_factor(rate):.3g}, and "
            f"{times.step_slowest * rate / times.step_rows:.3g} in the slowest step. "
            "Below 1 keeps up."
        )
    say(f"State: at most {size(times.cache_bytes)}.")


def _rows(count: int, name: str, rate: float | None) -> str:
    lasting = f" ({duration(count / rate)})" if rate else ""
    return f"{count:,} row{'s' * (count != 1)} of {name!r}{lasting}"
