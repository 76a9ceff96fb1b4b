"""Driving a decoder through its seam, with no decode loop."""

from dataclasses import replace

import numpy as np

from greenroom.kernels.draw import Want
from greenroom.kernels.plan import PAGE_TOKENS
from greenroom.pipeline.backends import select
from greenroom.pipeline.backends.track import Track
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.reader import read_package

PAGES_EACH = 8


def engine_options(backend, **options):
    defaults = {"device": "cpu", "precision": "f32", "threads": 1, "kv_pages": 4 * PAGES_EACH}
    return EngineOptions(backend=backend, **defaults | options)


def open_decoder(folder, backend, **options):
    return select.open_decoder(read_package(folder), engine_options(backend, **options)).component


def step(decoder, *chunks):
    """The logits of one step."""
    decoder.step(chunks).picks()
    return decoder.logits()


class Sequence:
    """One of up to four. It gives up its pages as soon as the decoder says that it may."""

    def __init__(self, decoder, extras=lambda tokens: {}, number=0):
        self.decoder, self.extras, self.tokens = decoder, extras, []
        self.track = Track(decoder, number, PAGES_EACH * PAGE_TOKENS)
        self.pages = {group: pages[::-1] for group, pages in self.track.pages.items()}

    def chunk(self, tokens, wanted=None, want=None):
        """The last `wanted` of its rows get logits; by default, all."""
        start, self.tokens = len(self.tokens), self.tokens + tokens
        wants = [want or Want()] * (len(tokens) if wanted is None else wanted)
        chunk = self.track.chunk(self.tokens, start, len(self.tokens), self.extras(tokens), wants)
        pages = {
            group: [-1 if n in group.hidden_pages(start) else page for n, page in enumerate(table)]
            for group, table in self.pages.items()
        }
        return replace(chunk, pages=pages)

    def feed(self, tokens, sizes=()):
        """Every token's logits: chunks of these sizes, then of as many as a step can give."""
        cuts = np.cumsum(sizes, dtype=int).tolist()
        cuts += range(sum(sizes), len(tokens), self.decoder.limits.wanted)
        parts = [part.tolist() for part in np.split(np.array(tokens), cuts)]
        return np.concatenate([step(self.decoder, self.chunk(part)) for part in parts if part])
