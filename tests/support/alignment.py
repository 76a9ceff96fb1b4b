"""A tiny Whisper with alignment heads, and its tokens' ends by a plain route."""

import json

import numpy as np
import onnx
import onnxruntime as ort

from greenroom.pipeline.convert import convert
from greenroom.pipeline.decode.aligner import Aligner
from greenroom.pipeline.decode.inputs import SequenceInputs
from greenroom.pipeline.decode.job import Job
from greenroom.pipeline.decode.sampling.sampler import Sampler
from greenroom.pipeline.decode.sampling.settings import Sampling
from greenroom.pipeline.decode.sequence import Sequence
from greenroom.pipeline.package.reader import read_package
from support.checkpoints import write_whisper

HEADS = [[0, 1], [1, 0], [1, 1]]
FRAMES = 40


def aligned_whisper(folder, heads=HEADS, **config):
    checkpoint = write_whisper(folder / "checkpoint", **config)
    (checkpoint / "generation_config.json").write_text(json.dumps({"alignment_heads": heads}))
    convert(checkpoint, folder / "package", "whisper")
    return read_package(folder / "package")


def add_job(loop, spec, number, count, generated=()):
    """An answer of `count` tokens about random frames."""
    random, prompt = np.random.default_rng(number), [5, 6, 7]
    shapes = {name: spec.port(name).shape for name in spec.held_inputs}
    known = {name: random.normal(0, 3, (1, *s[1:])).astype("f4") for name, s in shapes.items()}
    inputs = SequenceInputs(spec, known, prompt)
    sampler = Sampler(Sampling(max_tokens=count, temperature=1), len(prompt), spec.vocab_size, None)
    sequence = Sequence(number, [*prompt, *generated], len(prompt), [(0, bytes([number]))])
    aligner = Aligner(spec.io.alignment, inputs.fixed, FRAMES)
    loop.add(job := Job(sequence, sampler, inputs, lambda update: None, aligner=aligner))
    return job


def ends_of(job):
    return job.aligner.ends(range(job.sequence.prompt_len, len(job.sequence.tokens)))


def plain_ends(spec, job):
    """One call of plain ONNX Runtime over all the tokens, and then the textbook's steps."""
    model, tokens = onnx.load(spec.decoder.path), job.sequence.tokens[:-1]
    layers = [node for node in model.graph.node if "cross_key" in "".join(node.input)]
    model.graph.output.extend(onnx.ValueInfoProto(name=node.input[0]) for node in layers)
    feeds = {"input_ids": np.array([tokens]), "position_ids": np.arange(len(tokens))[None]}
    feeds |= {spec.io.mask: np.ones((1, len(tokens)), int), **job.inputs.fixed}
    for port in spec.io.kv:
        _, heads, _, size = spec.decoder.inputs[port].shape
        feeds[port] = np.zeros((1, heads, 0, size), "f4")
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    queries = session.run([node.input[0] for node in layers], feeds)

    total = 0
    for layer, head in HEADS:
        own = queries[layer].reshape(len(tokens), heads, size)[job.sequence.prompt_len :, head]
        weights = np.exp(own @ feeds[f"cross_key_{layer}"][0, head].T.astype(float) / size**0.5)
        weights = (weights / weights.sum(axis=1, keepdims=True))[:, :FRAMES]
        padded = np.pad((weights - weights.mean(0)) / weights.std(0), ((0, 0), (3, 3)), "reflect")
        total += np.transpose([np.median(padded[:, at : at + 7], 1) for at in range(FRAMES)])
    entries = plain_path(-total)
    return [*entries, entries[-1]]


def plain_path(costs):
    best = {(-1, -1): (0, [])}
    for (row, column), cost in np.ndenumerate(costs):
        before = [(row - 1, column - 1), (row - 1, column), (row, column - 1)]
        total, entries = min(best[cell] for cell in before if cell in best)
        best[row, column] = total + cost, [*entries, column][: row + 1]
    return best[row, column][1]
