"""Speak with Piper, and start the sound before its vocoder has seen the whole sentence.

    python examples/speak.py -o speech.wav
    python examples/speak.py -o speech.wav "$(espeak-ng -q --ipa 'Good morning')."

Piper turns phonemes into frames, which needs the whole sentence, and frames into sound, which is
most of the work. The first half runs as it is, and ortkv streams the second.
It needs huggingface_hub, and the first run downloads the voice.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import soundfile
from huggingface_hub import hf_hub_download

import ortkv

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# It is very cold today, so please close the window before you leave the house.
SENTENCE = "ɪt ɪz vˈɛɹi kˈoʊld tədˈeɪ, sˌoʊ plˈiːz klˈoʊz ðə wˈɪndoʊ bᵻfˌoːɹ juː lˈiːv ðə hˈaʊs."  # noqa: RUF001

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("phonemes", nargs="?", default=SENTENCE, help="in IPA")
parser.add_argument("-o", "--output", type=Path, default=Path("speech.wav"))
parser.add_argument("--step", type=int, default=24, help="frames of 256 samples in a step")
parser.add_argument("--threads", type=int, default=1)
args = parser.parse_args()

voice = json.loads(Path(hf_hub_download(VOICES, f"{VOICE}.json")).read_text("utf-8"))
table, rate, said = voice["phoneme_id_map"], voice["audio"]["sample_rate"], args.phonemes.split()
if unknown := set("".join(said)) - table.keys():
    parser.error(f"the voice has no phoneme {' '.join(sorted(unknown))}")
if args.step < 1:
    parser.error("--step must be at least 1")
ids = [n for sign in "_".join(f"^{' '.join(said)}$") for n in table[sign]]
scales = [voice["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
feeds = {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)])}
feeds["scales"] = np.float32(scales)

# Cut the file where the vocoder begins.
model = onnx.load(hf_hub_download(VOICES, VOICE))
(cut,) = (node.input[0] for node in model.graph.node if node.name == "/dec/conv_pre/Conv")
declared = onnx.helper.make_tensor_value_info(cut, onnx.TensorProto.FLOAT, [1, 192, "frames"])
model.graph.value_info.append(declared)
halves, options = onnx.utils.Extractor(model), onnxruntime.SessionOptions()
options.intra_op_num_threads = args.threads
first_half, vocoder = halves.extract_model([*feeds], [cut]), halves.extract_model([cut], ["output"])
framer, whole = (
    onnxruntime.InferenceSession(half.SerializeToString(), options, ["CPUExecutionProvider"])
    for half in (first_half, vocoder)
)
session = ortkv.Session(ortkv.optimize(vocoder, grow={cut: 2}), threads=args.threads)


def sound_of(frames):
    """Pieces of sound, each as soon as it is final. A player would take them from here."""
    cache = session.prime()
    for start in range(0, frames.shape[2], args.step):
        yield session.step(cache, {cut: frames[:, :, start : start + args.step]})["output"].ravel()
    yield session.flush(cache)["output"].ravel()


def timed(work):
    """Its result, and the least of three times, in milliseconds."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = work()
        times.append(1000 * (time.perf_counter() - start))
    return result, min(times)


frames, framing = timed(lambda: framer.run(None, feeds)[0])
with soundfile.SoundFile(args.output, "w", rate, 1, "FLOAT") as file:
    for piece in sound_of(frames):
        file.write(piece)

first, waiting = timed(lambda: next(piece for piece in sound_of(frames) if piece.size))
_, streaming = timed(lambda: list(sound_of(frames)))
expected, at_once = timed(lambda: whole.run(None, {cut: frames})[0].ravel())
difference = np.abs(soundfile.read(args.output)[0] - expected).max()
print(
    f"Wrote {args.output}: {expected.size / rate:.1f} s, within {difference:.0e} of the original."
)
print(f"Phonemes to frames: {framing:.0f} ms. Then the vocoder takes")
print(f"  {waiting:.0f} ms to its first sound, which lasts {1000 * first.size / rate:.0f} ms,")
print(f"  {streaming:.0f} ms to stream it all, and {at_once:.0f} ms for the whole clip at once.")
