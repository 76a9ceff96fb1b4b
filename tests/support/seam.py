"""Driving a decoder through its seam, with no decode loop."""

import numpy as np

from greenroom.kernels.plan import PAGE_TOKENS
from greenroom.pipeline.backends import select
from greenroom.pipeline.backends.seams import Chunk, Logits
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.reader import read_package

PAGES_EACH = 8


def engine_options(backend, **options):
    defaults = {"device": "cpu", "precision": "f32", "threads": 1, "kv_pages": 4 * PAGES_EACH}
    return EngineOptions(backend=backend, **defaults | options)


def open_decoder(folder, backend, **options):
    return select.open_decoder(read_package(folder), engine_options(backend, **options)).component


def step(decoder, *chunks):
    """The logits of one step, in the loop's order."""
    decoder.step(chunks)
    decoder.mirror_last_present_kv()
    return decoder.next_token_logits()


class Sequence:
    """One of up to four. It gives up its pages as soon as the decoder says that it may."""

    def __init__(self, decoder, extras=lambda tokens: {}, number=0):
        self.decoder, self.extras, self.number = decoder, extras, number
        self.pages = list(range(number * PAGES_EACH, (number + 1) * PAGES_EACH))[::-1]
        self.length = 0

    def chunk(self, tokens, logits=Logits.ALL, **fields):
        start, self.length = self.length, self.length + len(tokens)
        oldest = start + 1 - (self.decoder.sliding_window or self.length)
        pages = [
            -1 if self.decoder.sink_tokens <= first <= oldest - PAGE_TOKENS else page
            for first, page in zip(range(0, self.length, PAGE_TOKENS), self.pages, strict=False)
        ]
        return Chunk(self.number, tokens, start, pages, self.extras(tokens), logits, **fields)

    def feed(self, tokens, sizes=()):
        """Every token's logits: chunks of these sizes, then a last chunk of what is left."""
        parts = [part.tolist() for part in np.split(np.array(tokens), np.cumsum(sizes, dtype=int))]
        return np.concatenate([step(self.decoder, self.chunk(part)) for part in parts if part])
