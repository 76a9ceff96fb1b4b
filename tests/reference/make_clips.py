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
        "150",
        "Good morning, and welcome to the program. Today we will learn a new language.",
    ),
    "spanish": ("es", "150", "Buenos días, ¿cómo está usted?"),
    "go": ("en+m3", "260", "go"),
}

if __name__ == "__main__":
    for name, (voice, pace, text) in CLIPS.items():
        spoken = subprocess.check_output(["espeak-ng", "--stdout", "-s", pace, "-v", voice, text])
        resampler = av.AudioResampler("s16", "mono", RATE)
        path = Path(__file__).with_name(f"{name}.wav")
        with av.open(io.BytesIO(spoken)) as source, wave.open(str(path), "wb") as clip:
            clip.setparams((1, 2, RATE, 0, "NONE", ""))
            for frame in [*source.decode(audio=0), None]:
                for resampled in resampler.resample(frame):
                    clip.writeframes(resampled.to_ndarray().tobytes())
