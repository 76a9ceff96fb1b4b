"""ONNX Runtime GenAI's tokens a second."""

import json
import time

import numpy as np
import onnxruntime_genai as genai
from timing import MODEL, THREADS, print_speeds

config = genai.Config(MODEL)
session = {"session_options": {"intra_op_num_threads": THREADS}}
config.overlay(json.dumps({"model": {"decoder": session}}))
model = genai.Model(config)


def generate(prompts, answer):
    params, length = genai.GeneratorParams(model), prompts.shape[1] + answer
    params.set_search_options(
        batch_size=len(prompts), min_length=length, max_length=length, do_sample=False
    )
    generator = genai.Generator(model, params)
    start, times = time.perf_counter(), []
    generator.append_tokens(prompts.astype(np.int32))
    for _ in range(answer):
        generator.generate_next_token()
        times.append(time.perf_counter() - start)
    return times[0], times[-1]


print_speeds(generate)
