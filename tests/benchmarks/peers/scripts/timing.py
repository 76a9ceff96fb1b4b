"""What the peers that generate text in Python share. Each takes THREADS MODEL.

A line of input is a list of works, in JSON, and is answered by a list of their tokens a second.
"""

import json
import sys

import numpy as np

THREADS, MODEL = int(sys.argv[1]), sys.argv[2]


def print_speeds(generate):
    """`generate(prompts, answer)` gives the seconds to the first token and to the last."""

    def timed(prompt, answer, streams):
        return generate(np.random.default_rng().integers(100, 40_000, (streams, prompt)), answer)

    def speed(prompt, answer, streams, warm_up):
        timed(min(prompt, warm_up), 2, streams)
        first, last = timed(prompt, answer, streams)
        if streams > 1:
            return streams * answer / last
        return prompt / first if answer == 1 else (answer - 1) / (last - first)

    for line in sys.stdin:
        print(json.dumps([speed(**work) for work in json.loads(line)]), flush=True)
