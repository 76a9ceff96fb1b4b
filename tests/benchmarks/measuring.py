"""What the benchmarks share: their models, their prompts, and taking turns on a noisy machine."""

import argparse
import asyncio
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from PIL import Image

import greenroom
from greenroom.bench.memory import status_bytes

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CAT = Path(__file__).parents[2] / "docs" / "pictures" / "cat.png"
SPEECH = Path(__file__).parents[1] / "reference" / "english.wav"
TO_THE_END = {"ignore_eos": True, "temperature": 0}

rng = np.random.default_rng(0)


def smollm(size):
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def parser_for(description, rounds):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=rounds, help="of which the median is kept")
    return parser


def load(model, **options):
    """Unless `options` say otherwise, nothing is guessed or remembered."""
    return greenroom.load(model, **{"device": "cpu", "speculate": "off", "cache": False} | options)


def random_ids(count):
    return rng.integers(100, 40_000, count).tolist()


def random_request(length, answer):
    return {"input_ids": random_ids(length), "max_tokens": answer} | TO_THE_END


def unseen_photo(side=None):
    """No cache has met it."""
    photo = Image.open(CAT).convert("RGB")
    pixels = np.array(photo.resize((side, side)) if side else photo)
    pixels[0, :4] = rng.integers(0, 256, (4, 3))
    return pixels


def together(pipe, requests):
    """Their results, and the tokens a second of all their answers over the whole time."""

    async def ask():
        return await asyncio.gather(*(pipe.agenerate(**request) for request in requests))

    start = time.perf_counter()
    results = asyncio.run(ask())
    return results, sum(len(result.tokens) for result in results) / (time.perf_counter() - start)


def in_turns(measures, rounds):
    """Each one's median. They alternate, so that a slow minute harms them alike."""
    found = [{name: measure() for name, measure in measures.items()} for _ in range(rounds)]
    return {name: median(each[name] for each in found) for name in measures}


@contextmanager
def watching_private_bytes():
    """Yields a list that fills with this process's sizes: Linux keeps no peak of private memory."""
    process, is_over = psutil.Process(), threading.Event()
    sizes = [status_bytes(process, "RssAnon")]

    def watch():
        while not is_over.wait(0.02):
            sizes.append(status_bytes(process, "RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield sizes
    finally:
        is_over.set()
