"""OpenVINO GenAI's tokens a second, on one of llama.cpp's files."""

import os
import time
from itertools import count

import openvino
import openvino_genai as genai
from timing import MODEL, THREADS, print_speeds

scheduler = genai.SchedulerConfig()
scheduler.enable_prefix_caching = False
scheduler.max_num_batched_tokens = 2048  # so the first step takes whole prompts
properties = {"INFERENCE_NUM_THREADS": THREADS}
if "ONEDNN_MAX_CPU_ISA" in os.environ:  # or it would choose bfloat16 by what the processor has
    properties["INFERENCE_PRECISION_HINT"] = "f32"
pipe, numbers = genai.ContinuousBatchingPipeline(MODEL, scheduler, "CPU", properties), count()


def generate(prompts, answer):
    config = genai.GenerationConfig(max_new_tokens=answer, ignore_eos=True)
    start, times = time.perf_counter(), []
    handles = [pipe.add_request(next(numbers), openvino.Tensor(p[None]), config) for p in prompts]
    while pipe.has_non_finished_requests():
        pipe.step()
        times.append(time.perf_counter() - start)
    assert len(times) == answer == len(handles[-1].read_all()[0].generated_ids)
    return times[0], times[-1]


print_speeds(generate)
