"""Reads and writes WAV files with libsndfile, a block at a time."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ortkv._batch_axis import accepted_shape
from ortkv._errors import Error
from ortkv._jobs.files.arrays import BLOCK_BYTES, reading, release, spilled
from ortkv._runtime.feeds import show
from ortkv_format.manifest import Input, Length

SUFFIX = ".wav"
_RATES = range(1000, 768_001)
_MOST_CHANNELS = 64
_LARGEST_RIFF = (1 << 32) - (1 << 16)
# A program that writes to a pipe cannot go back to its header, and puts a huge length there.
_UNKNOWN_LENGTHS = [range(n - 8192, n + 8192) for n in (1 << 31, 1 << 32)]
_PROMISED_BYTES = r"^{} : (\d+) \(should be (\d+)\)"
_PROMISED_FRAMES = re.compile(r"frame count (\d+) does not match value from 'ds64' chunk of (\d+)")


@dataclass(frozen=True)
class Format:
    rate: int
    bits: int | None = None
    """None for float32, which holds any result as it is."""


def read_wav(path: Path, channels: Sequence[str], entry: Input) -> tuple[np.ndarray, int]:
    """The samples on the input's axes, mapped from a temporary file, and their rate."""
    import soundfile

    if entry.dtype != "int16" and "float" not in (entry.dtype or ""):
        raise Error(
            f"{path} holds sound, and {entry.name!r} takes {entry.dtype}. Give a .npy file."
        )
    with (
        reading(path, "a WAV file", soundfile.SoundFileError),
        path.open("rb") as raw,
        soundfile.SoundFile(raw.fileno(), closefd=False) as file,
    ):
        _check_whole(path, file.extra_info)
        chosen = _chosen(path, channels, file.channels)
        time, across = _axes(path, entry, file.frames, len(chosen))
        samples = spilled(_decoded(file, chosen, entry.dtype or ""))
        if samples is None:
            raise Error(f"{path} holds no samples. Save it again.")
        rate = file.samplerate
    rank = len(_shape(entry))
    if across is None:
        return samples.reshape([-1 if axis == time else 1 for axis in range(rank)]), rate
    samples = np.expand_dims(samples, tuple(range(2, rank)))
    return np.moveaxis(samples, (0, 1), (time, across)), rate


def check_rate(name: str, rate: float) -> int:
    if round(rate) not in _RATES:
        raise Error(
            f"The output {name!r} has {rate:g} rows a second, which is no rate of sound. "
            "Write it as .npy, or correct --rate."
        )
    if not math.isclose(rate, round(rate), rel_tol=1e-6):
        raise Error(
            f"The output {name!r} has {rate:.7g} rows a second, and a WAV file's rate is a whole "
            f"number. Check the input's rate, or give the output's as --rate {name}=HZ."
        )
    return round(rate)


def check_sound(name: str, array: np.ndarray, axis: int) -> None:
    """Raise unless an output with time on `axis`, of any length, could be sound."""
    if array.dtype.kind != "f" and array.dtype != np.int16:
        raise Error(f"The output {name!r} has the type {array.dtype}, not samples. Write .npy.")
    others = [n for index, n in enumerate(array.shape) if index != axis and n != 1]
    if others[1:] or not 0 < math.prod(others) <= _MOST_CHANNELS:
        raise Error(
            f"The output {name!r} has {' x '.join(map(str, others))} values in each row, and sound "
            f"has one axis of at most {_MOST_CHANNELS} channels. Write .npy."
        )


def write_wav(path: Path, name: str, rows: np.ndarray, form: Format, comment: str = "") -> None:
    """`rows` has time on its first axis."""
    import soundfile

    channels, subtype = math.prod(rows.shape[1:]), f"PCM_{form.bits}" if form.bits else "FLOAT"
    container = "RF64" if rows.size * (form.bits or 32) // 8 > _LARGEST_RIFF else "WAV"
    step, over, peak = BLOCK_BYTES // (8 * channels), 0, 0.0
    try:
        with soundfile.SoundFile(path, "w", form.rate, channels, subtype, None, container) as file:
            if comment:
                file.comment = comment
            for start in range(0, len(rows), step):
                block = np.array(rows[start : start + step], float).reshape(-1, channels)
                release(rows)
                block /= 32768 if rows.dtype == np.int16 else 1
                loud = np.abs(block)[np.abs(block) > 1]
                over, peak = over + loud.size, loud.max(initial=peak)
                file.write(_as_integers(block, form.bits, 32) if form.bits else block)
    except soundfile.SoundFileError as error:  # Such as a full disk, after which a run resumes.
        raise OSError(str(error)) from error
    if over:
        fate = "were clipped. Leave out --bits to keep them" if form.bits else "clip when played"
        warnings.warn(
            f"{name!r} peaks at {20 * math.log10(peak):+.1f} dBFS. {over:,} of its {rows.size:,} "
            f"samples pass full scale, and {fate}.",
            stacklevel=1,
        )


def _as_integers(samples: np.ndarray, bits: int, width: int) -> np.ndarray:
    """Rounded to the top `bits` of `width`, on the scale that reading divides by."""
    scale = 2.0 ** (bits - 1)
    whole = np.rint(np.nan_to_num(samples).clip(-1, 1) * scale).clip(None, scale - 1)
    return whole.astype(f"int{width}") << (width - bits)


def _check_whole(path: Path, log: str) -> None:
    """libsndfile reads a file that was cut short as a shorter one, and says so only in its log."""
    chunk = "data" if "\ndata : " in log else "RIF[FX]"  # Many tags fill the log before the sound.
    found = re.findall(_PROMISED_BYTES.format(chunk), log, re.MULTILINE)
    sizes = [(int(held), int(promised)) for promised, held in found]
    sizes += [(int(held), int(promised)) for held, promised in _PROMISED_FRAMES.findall(log)]
    for held, promised in sizes:
        if held < promised and not any(promised in lengths for lengths in _UNKNOWN_LENGTHS):
            raise Error(
                f"{path} is cut short: it has {100 * held // promised}% of the sound that its "
                "header promises. Copy it again, or save what is there from an audio editor."
            )


def _chosen(path: Path, words: Sequence[str], count: int) -> list[list[int]]:
    """For each channel that the model gets, those of the file that it is the mean of."""
    choices = {str(n + 1): [n] for n in range(count)}
    words, choices = words or list(choices), choices | {"mean": list(range(count))}
    if unknown := [word for word in words if word not in choices]:
        raise Error(f"{path} has no channel {unknown[0]!r}. Choose from {', '.join(choices)}.")
    return [choices[word] for word in words]


def _decoded(file: Any, chosen: list[list[int]], dtype: str) -> Iterator[np.ndarray]:
    kind = "float64" if dtype == "float64" else "float32"
    while len(block := file.read(BLOCK_BYTES // (4 * file.channels), kind, always_2d=True)):
        block = np.stack([block[:, mixed].mean(1) for mixed in chosen], 1)
        yield _as_integers(block, 16, 16) if dtype == "int16" else block


def _shape(entry: Input) -> list[Length]:
    """An input of any rank gets `[channels, time]`."""
    return accepted_shape(entry) or [None] * max(2, (entry.axis or 0) + 1)


def _axes(path: Path, entry: Input, frames: int, channels: int) -> tuple[int, int | None]:
    """Where time lies, and the channels if there are several."""
    shape = _shape(entry)
    free = [axis for axis, n in enumerate(shape) if not isinstance(n, int)]
    takes = f"{entry.name!r} has the shape {show(entry.shape or tuple(shape))}"
    times = [axis for axis, n in enumerate(shape) if n == frames] or free[1:] or free
    if entry.axis is None and len(times) != 1:
        raise Error(
            f"{path} has {frames:,} samples, and {takes}, with no one axis for them. "
            "Give it as a .npy file."
        )
    time = times[0] if entry.axis is None else entry.axis % len(shape)
    fixed = {a: n for a, n in enumerate(shape) if a != time and isinstance(n, int) and n != 1}
    if len(fixed) > 1 or max(fixed.values(), default=0) > max(_MOST_CHANNELS, channels):
        raise Error(f"{path} holds sound, and {takes}, which is not one of samples.")
    across, wanted = next(iter(fixed.items()), (None, 1))
    if not fixed and channels > 1 and (spare := [axis for axis in free if axis != time]):
        return time, spare[-1]
    if channels != wanted:
        choice = ",".join(str(min(n, channels - 1) + 1) for n in range(wanted))
        raise Error(
            f"{path} gives {channels} channel{'s' * (channels != 1)}, and {entry.name!r} takes "
            f"{wanted}. Choose as {path}:{choice}{f', or mix as {path}:mean' * (wanted == 1)}."
        )
    return time, across
