"""ONNX Runtime GenAI's tokens a second: FOLDER THREADS PROMPT ANSWER STREAMS."""

import json
import sys
import time

import numpy as np
import onnxruntime_genai as genai

threads, prompt, answer, streams = map(int, sys.argv[2:])
config = genai.Config(sys.argv[1])
session = {"session_options": {"intra_op_num_threads": threads}}
config.overlay(json.dumps({"model": {"decoder": session}}))
model = genai.Model(config)


def generate(prompt, answer):
    """Seconds to the first token and to the last."""
    params, length = genai.GeneratorParams(model), prompt + answer
    params.set_search_options(
        batch_size=streams, min_length=length, max_length=length, do_sample=False
    )
    generator = genai.Generator(model, params)
    ids = np.random.default_rng().integers(100, 40_000, (streams, prompt), np.int32)
    start, times = time.perf_counter(), []
    generator.append_tokens(ids)
    for _ in range(answer):
        generator.generate_next_token()
        times.append(time.perf_counter() - start)
    return times[0], times[-1]


generate(prompt if answer == 1 else 16, 4)
first, last = generate(prompt, answer)
if streams > 1:
    print(streams * answer / last)
else:
    print(prompt / first if answer == 1 else (answer - 1) / (last - first))
