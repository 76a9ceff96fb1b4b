"""A decode loop that a test turns by hand, and random things to ask of it."""

from greenroom.pipeline.backends.seams import Outcome
from greenroom.pipeline.backends.select import open_decoder
from greenroom.pipeline.decode.inputs import SequenceInputs
from greenroom.pipeline.decode.job import Job
from greenroom.pipeline.decode.loop import DecodeLoop
from greenroom.pipeline.decode.sampling.grammar import Constraints, compile_constraint
from greenroom.pipeline.decode.sampling.sampler import Sampler
from greenroom.pipeline.decode.sampling.settings import Sampling
from greenroom.pipeline.decode.sequence import Sequence
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.reader import read_package
from support.architectures import VOCABULARY


class Harness:
    """With `runs_ahead`, the loop treats the decoder as it does a GPU."""

    def __init__(self, folder, backend="native", runs_ahead=False, **options):
        self.spec = read_package(folder)
        defaults = {"device": "cpu", "precision": "f32", "prefill_chunk": 8, "threads": 1}
        options = EngineOptions(backend=backend, **defaults | options)
        decoder = open_decoder(self.spec, options).component
        decoder.runs_ahead = runs_ahead
        self.loop, self.sent = DecodeLoop(decoder, None, share_prefixes=options.cache), {}

    def add(self, prompt, count, regex=None, **settings):
        sequence = Sequence(len(self.sent), list(prompt), len(prompt))
        constraint = regex and Constraints(self.spec).start(compile_constraint(None, regex, None))
        settings = Sampling(max_tokens=count, **settings)
        sampler = Sampler(settings, len(prompt), self.spec.vocab_size, constraint)
        inputs = SequenceInputs(self.spec, {}, prompt)
        sequence.spans = inputs.spans
        self.loop.add(Job(sequence, sampler, inputs, self.sent.setdefault(sequence, []).append))
        return sequence

    def finish(self):
        while self.loop.turn():
            pass

    def answer(self, prompt, count, **settings):
        sequence = self.add(prompt, count, **settings)
        self.finish()
        return sequence

    def received(self, sequence):
        updates = self.sent[sequence]
        names = ("tokens", "logprobs", "prompt_logprobs")
        return [[item for update in updates for item in getattr(update, n)] for n in names]


def random_request(random, stems):
    def one_of(*values):
        return values[random.integers(len(values))]

    own = random.integers(0, VOCABULARY, one_of(1, 5, 20)).tolist()
    return {
        "prompt": one_of(*stems)[: one_of(0, 31, 40, 64, 70)] + own,
        "count": int(random.integers(1, 70)),
        "seed": int(random.integers(99)),
        "logprobs": 2,
        "prompt_logprobs": one_of(*[None] * 7, 1),
        "stop_tokens": one_of([], [3]),
        **one_of({}, {"temperature": 1}, {"temperature": 2, "top_k": 20, "top_p": 0.9}),
        **one_of({}, {"repetition_penalty": 1.3, "frequency_penalty": 0.5}, {"logit_bias": {5: 3}}),
    }


def fail_now_and_then(decoder, random):
    """Some steps of several sequences fail once they have run: at once, or when they are read."""
    real_step = decoder.step

    def fail():
        raise RuntimeError("a passing fault")

    def step(chunks):
        outcome, luck = real_step(chunks), random.random() if len(chunks) > 1 else 1
        return fail() if luck < 0.03 else Outcome(True, fail) if luck < 0.06 else outcome

    decoder.step = step
