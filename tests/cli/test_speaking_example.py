"""examples/speak.py, on Piper's real weights."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile


@pytest.mark.slow
def test_the_streamed_voice_is_the_originals(tmp_path):
    script = Path(__file__).parents[2] / "examples/speak.py"
    said = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
    assert float(re.search(r"within (\S+) of", said)[1]) < 1e-4
    sound, rate = soundfile.read(tmp_path / "speech.wav")
    assert rate == 22050 and 3 < len(sound) / rate < 8 and 0.02 < sound.std() < 0.5
