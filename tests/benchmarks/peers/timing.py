"""What the peers that run in Python share. Each takes MODEL THREADS WORKS_AS_JSON."""

import json
import sys

import numpy as np

MODEL, THREADS, WORKS = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])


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

    print(json.dumps([speed(**work) for work in WORKS]))
