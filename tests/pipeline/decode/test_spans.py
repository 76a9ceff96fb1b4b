"""Tokens that see each other in both directions, from the door to both back ends."""

from dataclasses import replace

import numpy as np
import pytest

import greenroom
from greenroom import InputError, ModelError
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.prompt.builder import Prompt
from greenroom.pipeline.verify.compare import compare
from support import architectures, bidirectional
from support.bidirectional import MAX_SPAN, PICTURE, last_keys, plain_logits
from support.seam import Sequence, engine_options, open_decoder, step

PROMPT = [*range(30), *[PICTURE] * 40, 5, *[PICTURE] * 9, *range(20)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return bidirectional.write(tmp_path_factory.mktemp("spans"))


@pytest.fixture(scope="module", params=["native", "ort"])
def pipe(request, folder):
    options = {"backend": request.param, "precision": "f32", "prefill_chunk": 16, "device": "cpu"}
    with greenroom.load(folder, in_process=True, **options) as pipe:
        yield pipe


def test_every_row_has_the_logits_of_plain_onnx_runtime(folder):
    sequence, keys, logits = Sequence(open_decoder(folder, "native")), last_keys(PROMPT), []
    for start, end in [(0, 25), (25, 70), (70, 100)]:
        chunk = replace(sequence.chunk(PROMPT[start:end]), extras={"last_keys": keys[:, start:end]})
        logits.append(step(sequence.decoder, chunk))
    expected = plain_logits(folder, PROMPT)
    np.testing.assert_allclose(np.concatenate(logits), expected, 0, 3e-4)
    causal = architectures.plain_logits(folder, PROMPT, last_keys=np.arange(100)[None])
    assert np.abs(causal - expected)[-1].max() > 0.01


def test_a_hit_ends_outside_a_span_and_only_after_an_equal_one(pipe, folder):
    shorter = [*PROMPT[:66], *range(34)]  # its first two pages have the same tokens
    before = [*range(7, 40), *[PICTURE] * 40]
    turns = [(PROMPT, 0), (shorter, 0), (shorter, 96), (PROMPT, 96), ([*PROMPT[:71], 1], 0)]
    for prompt, cached in [*turns, ([*before, 1], 0), ([*before, 2], 32)]:
        result = pipe.generate(input_ids=prompt, max_tokens=4, logprobs=0)
        logits = plain_logits(folder, prompt, result.tokens[:-1])[-4:]
        expected = logits.max(1) - np.logaddexp.reduce(logits, axis=1)
        assert (result.tokens, result.cached_tokens) == (logits.argmax(1).tolist(), cached)
        np.testing.assert_allclose([each["logprob"] for each in result.logprobs], expected, 0, 3e-4)


def test_what_a_span_rules_out_is_refused(pipe):
    with pytest.raises(InputError, match=r"46 placeholders in a row.*holds 45"):
        pipe.generate(input_ids=[PICTURE] * (MAX_SPAN + 1))
    with pytest.raises(InputError, match="prompt_logprobs"):
        pipe.generate(input_ids=PROMPT, prompt_logprobs=1)


def test_verify_cuts_no_span(folder):
    options = engine_options("native", prefill_chunk=16)
    assert compare(read_package(folder), options, Prompt(PROMPT), 3).problems == []


def test_a_chunk_that_sees_past_its_end_never_reaches_the_kernels(folder):
    sequence = Sequence(open_decoder(folder, "native"))
    chunk = replace(sequence.chunk(PROMPT[:40]), extras={"last_keys": last_keys(PROMPT)[:, :40]})
    with pytest.raises(ValueError, match="ends inside a span"):
        sequence.decoder.step([chunk])


def test_an_imposed_window_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"sink_tokens.*bidirectional"):
        read_package(bidirectional.write(tmp_path, sliding_window=8, sink_tokens=0))
