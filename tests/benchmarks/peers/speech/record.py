"""Reads text.txt aloud, in changing voices, speeds, levels and noise. Runs among the peers.

Usage: record.py MINUTES OUTPUT.wav. Each sentence, and when it ends, goes to OUTPUT.json.
"""

import json
import re
import sys
import wave
from itertools import count
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

RATE = 16000
VOICES = ["en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high"]
PARAGRAPHS = (Path(__file__).parent / "text.txt").read_text().splitlines()
rng = np.random.default_rng(0)


def load(name):
    path = f"en/{name.replace('-', '/')}/{name}.onnx"
    return PiperVoice.load(
        *(hf_hub_download("rhasspy/piper-voices", path + e) for e in ("", ".json"))
    )


def spoken(voice, sentence, pace):
    chunks = voice.synthesize(sentence, SynthesisConfig(length_scale=pace))
    samples = np.concatenate([chunk.audio_float_array for chunk in chunks])
    length = round(len(samples) * RATE / voice.config.sample_rate)
    resampled = np.fft.irfft(np.fft.rfft(samples), length)
    return resampled / resampled.std()


def sentences():
    """Each with the pause after it. A paragraph comes round again in another voice."""
    voices = [load(name) for name in VOICES]
    for number in count():
        voice = voices[(number + number // len(PARAGRAPHS)) % len(voices)]
        pace = rng.uniform(0.9, 1.2)
        level, noise = 10 ** (rng.uniform([-34, -40], [-24, -8]) / 20)
        *others, last = re.split(r"(?<=[.?]) ", PARAGRAPHS[number % len(PARAGRAPHS)])
        pauses = [*rng.uniform(0.1, 0.7, len(others)), rng.uniform(0.7, 2.5)]
        for sentence, pause in zip([*others, last], pauses, strict=True):
            samples = np.pad(spoken(voice, sentence, pace), (0, round(pause * RATE)))
            yield sentence, level * (samples + rng.normal(0, noise, len(samples)))


if __name__ == "__main__":
    minutes, output = float(sys.argv[1]), Path(sys.argv[2])
    script = []
    with wave.open(str(output), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        for sentence, samples in sentences():
            file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
            script.append({"text": sentence, "end": file.tell() / RATE})
            if script[-1]["end"] >= 60 * minutes:
                break
    output.with_suffix(".json").write_text(json.dumps(script))
