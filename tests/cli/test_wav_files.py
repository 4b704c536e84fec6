"""WAV files into and out of a stream."""

import json
import struct
import wave
from pathlib import Path

import numpy as np
import pytest
import soundfile
from written_streams import stream

from tools.graphs.oracle import assert_close

RUN = ("run", "bundle", "in.wav", "-o", "out.wav")
# Eight bits hold these exactly.
SOUND = np.random.default_rng(0).integers(-128, 128, (200, 2)).astype("f4") / 128


def prepared(kind, channels=1, rate=16000, **options):
    soundfile.write("in.wav", SOUND[:, :channels], rate, **options)
    return stream(kind, Path())


def written():
    return soundfile.read("out.wav", dtype="float32", always_2d=True)


@pytest.mark.parametrize(
    ("subtype", "container", "endian"),
    [
        *((kind, "WAV", None) for kind in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "DOUBLE")),
        ("FLOAT", "WAVEX", None),
        ("PCM_24", "RF64", None),
        ("PCM_16", "WAV", "BIG"),
    ],
)
def test_every_encoding_gives_the_same_samples(cli, subtype, container, endian):
    prepared("copy", subtype=subtype, format=container, endian=endian)
    assert "at 32000 Hz" in cli(*RUN).out
    sound, rate = written()
    assert rate == 32000 and np.array_equal(sound, SOUND[:, :1].repeat(2, 0))


@pytest.mark.parametrize("bits", [16, 24, 32])
def test_integers_come_back_bit_for_bit(cli, bits):
    prepared("copy")
    assert "Warning" not in cli(*RUN, "--bits", bits).err
    with wave.open("out.wav") as file:
        assert file.getsampwidth() == bits // 8
    assert np.array_equal(written()[0][::2], SOUND[:, :1])


@pytest.mark.parametrize(
    ("kind", "choice", "x"),
    [
        ("stereo", "", SOUND.T[None]),
        ("stereo", ":2,1", SOUND.T[None, ::-1]),
        ("filter", "", SOUND.T[:, None]),
        ("reflected", ":2", SOUND.T[None, 1:]),
        ("reflected", ":mean", SOUND.mean(1)[None, None]),
        ("time first", "", SOUND[None]),
    ],
)
def test_channels_find_their_axis(cli, kind, choice, x):
    (y,) = prepared(kind, 2).original.run(None, {"x": np.ascontiguousarray(x)})
    cli("run", "bundle", f"in.wav{choice}", "-o", "out.wav", "--chunk", 33)
    assert_close([written()[0]], [y[0] if kind == "time first" else y.reshape(-1, 200).T])


def test_channels_that_do_not_fit(cli):
    prepared("reflected", 2)
    assert "in.wav:1, or mix as in.wav:mean" in cli(*RUN, status=2).err
    assert "no channel '3'" in cli("run", "bundle", "in.wav:3", "-o", "out.wav", status=2).err
    prepared("stereo", 1)
    assert "takes 2. Choose as in.wav:1,1" in cli(*RUN, status=2).err


def test_the_rate_of_other_inputs_is_an_option(cli):
    stream("vocoder", Path())
    np.save("x.npy", SOUND[:30].reshape(1, 3, 20))
    run = ("run", "bundle", "x.npy", "-o", "out.wav")
    assert "--rate HZ" in cli(*run, status=2).err
    for rate in ("22050", "y=22050", "x=5512.5"):
        cli(*run, "--rate", rate)
        assert written()[1] == 22050
    assert "whole number" in cli(*run, "--rate", "x=5512.3", status=2).err
    assert "no rate of sound" in cli(*run, "--rate", "22.05", status=2).err
    assert "no rows of time" in cli(*run, "--rate", "z=1", status=2).err
    assert "not a rate" in cli(*run, "--rate", "nan", status=2).err


def test_rates_that_cannot_be_right(cli):
    prepared("filter", rate=44100)
    assert "does not resample" in cli(*RUN, "--rate", 16000, status=2).err
    prepared("encoder")
    assert "500 rows a second" in cli(*RUN, status=2).err
    assert not [*Path().glob("out*")]


def test_clipping_is_reported_and_never_wraps(cli):
    stream("copy", Path())
    soundfile.write("in.wav", [0.5, 2, -2, 1], 8000, "FLOAT")
    assert "+6.0 dBFS. 4 of its 8 samples" in cli(*RUN).err
    assert written()[0].max() == 2
    assert "were clipped" in cli(*RUN, "--bits", 16).err
    assert soundfile.read("out.wav", dtype="int16")[0][::2].tolist() == [
        16384,
        32767,
        -32768,
        32767,
    ]


@pytest.mark.parametrize("container", ["WAV", "WAVEX", "RF64"])
@pytest.mark.parametrize(
    ("kept", "words"), [(-2, "cut short"), (250, "cut short"), (20, "damaged")]
)
def test_a_file_that_was_cut_short(cli, container, kept, words):
    prepared("copy", format=container)
    Path("in.wav").write_bytes(Path("in.wav").read_bytes()[:kept])
    assert words in cli(*RUN, status=2).err


@pytest.mark.parametrize("length", [0xFFFFFFFF, 0x7FFFF000])
def test_a_file_from_a_pipe_has_no_length(cli, length):
    prepared("copy")
    data, size = Path("in.wav").read_bytes(), struct.pack("<I", length)
    Path("in.wav").write_bytes(data[:4] + size + data[8:40] + size + data[44:])
    cli(*RUN)
    assert len(written()[0]) == 400


def test_tags_are_passed_over_and_hide_no_cut(cli):
    prepared("copy")
    data, tags = Path("in.wav").read_bytes(), 300 * (b"JUNK" + struct.pack("<I", 3) + b"odd\0")
    body = data[8:36] + tags + data[36:]
    Path("in.wav").write_bytes(whole := b"RIFF" + struct.pack("<I", len(body)) + body)
    cli(*RUN)
    assert np.array_equal(written()[0][::2], SOUND[:, :1])
    Path("in.wav").write_bytes(whole[:-100])
    assert "cut short" in cli(*RUN, status=2).err


def test_a_file_with_no_samples(cli):
    stream("copy", Path())
    soundfile.write("in.wav", [], 8000)
    assert "holds no samples" in cli(*RUN, status=2).err


def test_a_sample_in_a_wav_file_gives_the_bundle_its_rate(cli):
    prepared("time first", 2)
    sample = ("--sample", "in.wav")
    assert (
        "(16000 Hz)" in cli("optimize", "model.onnx", "-o", "bundle", "--grow", "x:1", *sample).out
    )
    cli("verify", "bundle", "model.onnx", *sample)
    found = json.loads(cli("bench", "bundle", "model.onnx", *sample, "--seconds", 0, "--json").out)
    assert (found["rate"], found["shapes"]) == (16000, {"x": [1, 200, 2]})
    soundfile.write("in.wav", SOUND, 44100)
    assert "the bundle's sample was at 16000 Hz" in cli(*RUN).err


def test_a_sweep_streams_each_file(cli):
    original = prepared("filter").original
    Path("clips").mkdir()
    for channel in (0, 1):
        soundfile.write(f"clips/{channel}.wav", SOUND[:, channel], 8000)
    cli("sweep", "bundle", "clips", "x={}", "-o", "results", "--chunk", 64)
    for channel, path in zip((0, 1), sorted(Path("results").rglob("*.npz")), strict=True):
        expected = original.run(None, {"x": SOUND.T[None, None, channel].copy()})
        assert_close([np.load(path)["y"]], expected)
