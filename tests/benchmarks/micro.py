"""Seconds for each small piece of work, as JSON. `regressions.py` compares two commits'."""

import json
import timeit
from itertools import count
from pydoc_data.topics import topics

import ml_dtypes
import numpy as np

import greenroom
from greenroom.kernels.cpu.library import best_library
from greenroom.kernels.cpu.target import CpuTarget
from greenroom.kernels.host_draw import pick_on_host
from greenroom.kernels.plan import Constant, Linear, Plan, Rows
from greenroom.kernels.step import Segment
from greenroom.kernels.storage import Capacity
from greenroom.kernels.weights.quantize import quantized
from greenroom.pipeline.decode.cache.pool import BlockPool
from greenroom.pipeline.decode.sampling.grammar import Constraints, compile_constraint
from greenroom.pipeline.decode.sampling.sampler import Sampler
from greenroom.pipeline.decode.sampling.settings import Sampling
from greenroom.pipeline.decode.sequence import Sequence
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.pipeline.schemas.schema import Schema
from greenroom.pipeline.store.store import locate

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
spec, random = read_package(locate(SMOLLM)), np.random.default_rng(0)
logits = random.normal(0, 3, spec.vocab_size).astype(np.float32)


def best(work, number):
    return min(timeit.repeat(work, number=number, repeat=7)) / number


def sampling(**settings):
    sampler, history = Sampler(Sampling(**settings), 512, len(logits)), np.arange(512)
    return best(lambda: pick_on_host(logits, sampler.want(512), history), 200)


def grammar_masks():
    schema = {
        "type": "object",
        "properties": {"shop": {"type": "string"}, "sum": {"type": "number"}},
    }
    grammar, constraints = compile_constraint(Schema.of(schema), None, None), Constraints(spec)
    tokens = Tokenizer(spec.tokenizer).encode('{"shop": "The corner shop", "sum": 12.5')

    def follow():
        constraint = constraints.start(grammar)
        for token in tokens:
            constraint.allowed()
            constraint.accept(token)

    return best(follow, 5) / len(tokens)


def tokenising():
    tokenizer, text = Tokenizer(spec.tokenizer), topics["types"][:20_000]
    return best(lambda: tokenizer.encode(tokenizer.guard(text)), 5)


def page_allocation():
    pool, firsts = BlockPool(1024), count()

    def sequence():
        own = Sequence(0, [next(firsts), *[0] * 2047], 2048)
        pages = [pool.allocate() for _ in range(64)]
        for number, page in enumerate(pages):
            pool.publish(page, own.key(number))
        pool.release(pages)

    return best(sequence, 100)


def matmul(rows, bits=None):
    weight = Constant(None, random.normal(0, 0.05, (1536, 1536)).astype(ml_dtypes.bfloat16))
    if bits:
        weight = quantized(weight, bits)
    op = Linear(Rows.new(1536), (weight,), Rows.new(1536))
    plan = Plan({"x": op.x}, {"y": op.out}, (op,))
    executor = CpuTarget(best_library(), threads=2, exact=False).load(plan, Capacity(rows))
    extent = executor.begin(
        [Segment(0, 0, rows, inputs={"x": random.standard_normal((rows, 1536))})]
    )
    return best(lambda: executor.run(plan.body, extent), max(3, 200 // rows))


def decode(precision):
    with greenroom.load(
        SMOLLM, device="cpu", precision=precision, threads=2, in_process=True, speculate="off"
    ) as pipe:
        runs = (pipe.generate("Hello", max_tokens=64, ignore_eos=True) for _ in range(3))
        return 1 / max(result.decode_tok_s for result in runs)


BENCHMARKS = {
    "sampling, greedy": lambda: sampling(temperature=0),
    "sampling, top-p and a penalty": lambda: sampling(
        temperature=0.8, top_p=0.9, repetition_penalty=1.1
    ),
    "a grammar's mask": grammar_masks,
    "tokenising 20 kB": tokenising,
    "64 pages, taken and given back": page_allocation,
    **{
        f"matmul of {rows}, {name}": lambda rows=rows, bits=bits: matmul(rows, bits)
        for rows in (1, 256)
        for name, bits in {"bfloat16": None, "int8": 8, "int4": 4}.items()
    },
    **{f"a decode step, {name}": lambda name=name: decode(name) for name in ("auto", "int4")},
}

if __name__ == "__main__":
    print(json.dumps({name: measure() for name, measure in BENCHMARKS.items()}))
