"""Writes the spoken clips beside this file, with espeak-ng. Afterwards run `make references`."""

import io
import subprocess
import wave
from pathlib import Path

import av

RATE = 16000
CLIPS = {
    "english": (
        "en-us",
        "Good morning, and welcome to the program. Today we will learn a new language.",
    ),
    "spanish": ("es", "Buenos días, ¿cómo está usted?"),
}

if __name__ == "__main__":
    for name, (voice, text) in CLIPS.items():
        spoken = subprocess.check_output(["espeak-ng", "--stdout", "-s", "150", "-v", voice, text])
        resampler = av.AudioResampler("s16", "mono", RATE)
        path = Path(__file__).with_name(f"{name}.wav")
        with av.open(io.BytesIO(spoken)) as source, wave.open(str(path), "wb") as clip:
            clip.setparams((1, 2, RATE, 0, "NONE", ""))
            for frame in [*source.decode(audio=0), None]:
                for resampled in resampler.resample(frame):
                    clip.writeframes(resampled.to_ndarray().tobytes())
