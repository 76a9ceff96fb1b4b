"""The toy decoder of `support`: two layers, fed by `inputs_embeds` and a second routed tensor."""

import numpy as np

from generation import Generator, Request, spec_of
from greenroom.kernels.cuda.target import CudaTarget
from greenroom.pipeline.backends.native.compile.decoder import lower_decoder
from greenroom.pipeline.backends.native.run.decoder import NativeDecoder
from greenroom.pipeline.backends.native.run.on_cuda import cuda_decoder
from greenroom.pipeline.backends.seams import Limits
from support.toy_decoder import CONTEXT, VOCABULARY, Toy

TOY = Toy(head_norms=True, biases=True)
LIMITS = Limits(CONTEXT, chunk=24, pages=12, batch=4)


def lowered(folder, *, routed=False, toy=TOY):
    return lower_decoder(spec_of(toy.write(folder), CONTEXT), with_embedding=not routed)


def on_cuda(folder, *, routed=False, exact=False, capture=True, toy=TOY, limits=LIMITS):
    plan = lowered(folder, routed=routed, toy=toy)
    return Generator(cuda_decoder(plan, limits, exact=exact, capture=capture), toy.extras)


def unchecked(folder, *, routed=False, exact=False, limits=LIMITS):
    """Without the check at load, which takes seconds, nothing is captured until a step needs it."""
    plan, target = lowered(folder, routed=routed), CudaTarget(exact=exact)
    return Generator(NativeDecoder(plan, target, limits, capture=True), TOY.extras)


def requests(*lengths, seed=0, temperature=0.0):
    """After 30 tokens, the fourth new one is on a second page."""
    random = np.random.default_rng(seed)
    return [
        Request(random.integers(0, VOCABULARY, length).tolist(), n, temperature)
        for n, length in enumerate(lengths)
    ]


def greedy(requests, count, toy=TOY):
    """The answers of the NumPy model, which has no cache and shares no code with greenroom."""
    answers = [[] for _ in requests]
    for request, answer in zip(requests, answers, strict=True):
        while len(answer) < count:
            answer.append(int(toy.logits(request.prompt + answer)[-1].argmax()))
    return answers
