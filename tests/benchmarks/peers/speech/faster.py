"""faster-whisper at int8, greedy. Runs among the peers, and prints its seconds and its text.

Usage: faster.py MODEL THREADS BATCH RECORDING. A batch of 0 goes without the batched pipeline.
"""

import json
import sys
import time

from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

folder, threads, batch, recording = sys.argv[1:]
model = WhisperModel(folder, device="cpu", compute_type="int8", cpu_threads=int(threads))
options = {"language": "en", "beam_size": 1, "temperature": 0, "condition_on_previous_text": False}
if int(batch):
    model, options = BatchedInferencePipeline(model), options | {"batch_size": int(batch)}


def text_of(audio):
    segments, _ = model.transcribe(audio, **options)
    return "".join(segment.text for segment in segments)


text_of(decode_audio(recording)[: 5 * 16000])
start = time.perf_counter()
text = text_of(recording)
print(json.dumps({"seconds": time.perf_counter() - start, "text": text}))
