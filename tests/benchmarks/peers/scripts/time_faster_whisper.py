"""faster-whisper at int8, greedy, alone and batched: THREADS MODEL RECORDING.

Prints each way's seconds and text.
"""

import json
import sys
import time

from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

GREEDY = {"language": "en", "beam_size": 1, "temperature": 0, "condition_on_previous_text": False}

threads, folder, recording = sys.argv[1:]
model = WhisperModel(folder, device="cpu", compute_type="int8", cpu_threads=int(threads))


def timed(pipeline, **options):
    def text_of(audio):
        segments, _ = pipeline.transcribe(audio, **GREEDY, **options)
        return "".join(segment.text for segment in segments)

    text_of(decode_audio(recording)[: 5 * 16000])
    start = time.perf_counter()
    text = text_of(recording)
    return {"seconds": time.perf_counter() - start, "text": text}


alone, batched = timed(model), timed(BatchedInferencePipeline(model), batch_size=8)
print(json.dumps({"faster-whisper": alone, "batched": batched}))
