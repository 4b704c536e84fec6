"""Transcribe up to 30 seconds of English speech with Whisper.

    python examples/transcribe.py speech.wav

The encoder runs once, in `prime`. With no file, the program espeak-ng says a sentence.
The first run downloads, exports and compiles the model.
"""

import argparse
import io
import shutil
import subprocess
import wave
from pathlib import Path

import numpy as np
from transformers import WhisperProcessor

import ortkv

MODEL, RATE, MAX_TOKENS = "openai/whisper-tiny", 16000, 448
SENTENCE = "It is very cold today, so please close the window."

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wav", nargs="?", type=Path, help="a 16-bit WAV file")
parser.add_argument("--bundle", type=Path, default=Path("whisper-tiny.bundle"))
args = parser.parse_args()

if not args.wav and not shutil.which("espeak-ng"):
    parser.error("name a WAV file, or install espeak-ng")
speak = ["espeak-ng", "--stdout", "-s", "140", SENTENCE]
recording = args.wav.read_bytes() if args.wav else subprocess.check_output(speak)
with wave.open(io.BytesIO(recording)) as file:
    if file.getsampwidth() != 2:
        parser.error(f"{args.wav} does not have 16-bit samples")
    samples = np.frombuffer(file.readframes(30 * file.getframerate()), "<i2")
    sound = samples.reshape(-1, file.getnchannels()).mean(1) / 32768
    count = len(sound) * RATE // file.getframerate()
sound = np.fft.irfft(np.fft.rfft(sound), count) * count / len(sound)  # resampled to 16 kHz

if not args.bundle.exists():
    ortkv.optimize(f"hf:{MODEL}").save(args.bundle)
session, processor = ortkv.Session(args.bundle), WhisperProcessor.from_pretrained(MODEL)

mel = processor(sound, sampling_rate=RATE, return_tensors="np").input_features
cache = session.prime({"input_features": mel})
task = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
new, tokens = np.array([processor.tokenizer.convert_tokens_to_ids(task)]), []
while cache.length < MAX_TOKENS and processor.tokenizer.eos_token_id not in tokens:
    new = session.step(cache, {"decoder_input_ids": new}, last=True)["logits"].argmax(-1)
    tokens.append(new.item())

print(processor.tokenizer.decode(tokens, skip_special_tokens=True).strip())
