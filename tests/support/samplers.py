"""A sampler with the host's half of the work, as on `ort`."""

from greenroom.kernels.host_draw import pick_on_host
from greenroom.pipeline.decode.sampling.sampler import Sampler
from greenroom.pipeline.decode.sampling.settings import Sampling


def pick_after(prompt, answer, logits, **settings):
    sampler, tokens = Sampler(Sampling(**settings), len(prompt), len(logits)), [*prompt, *answer]
    for token in answer:
        sampler.accept(token)
    return pick_on_host(logits, sampler.want(len(tokens)), tokens)
