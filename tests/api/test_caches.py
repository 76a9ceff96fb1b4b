"""Batching and the caches must never change an answer."""

import shutil

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file, save_file

import greenroom
from greenroom.pipeline.store.store import locate
from support import plain_ort
from support.checkpoints import TOKEN_IDS, write_idefics3
from support.pipelines import is_idle, noise, stats, together, token_ids

IMAGE = TOKEN_IDS["<image>"]
BACKENDS = ["native", "ort"]


def load(folder, **options):
    return greenroom.load(
        folder, **{"in_process": True, "device": "cpu", "precision": "f32"} | options
    )


def mixed_requests():
    return [
        {
            "prompt": "abc " * (n % 5 * 6),
            "images": [noise(n % 3)] * (n % 2),
            "max_tokens": 40 + 5 * n,
            "ignore_eos": True,
            **({"temperature": 0.9, "seed": n, "top_k": 20 * (n % 2)} if n % 3 else {}),
        }
        for n in range(16)
    ]


@pytest.mark.parametrize(
    ("options", "pools"),
    [
        ({"precision": "auto"}, (None, 14)),
        ({"precision": "auto", "route_steps": True}, (14,)),
        ({"backend": "ort"}, (14,)),
    ],
    ids=str,
)
async def test_requests_sent_together_give_what_they_give_alone(tiny_vlm, options, pools):
    with load(tiny_vlm, cache=False, **options) as pipe:
        alone = [pipe.generate(**request).tokens for request in mixed_requests()]
    for pages in pools:
        with load(tiny_vlm, kv_pages=pages, prefill_chunk=13, **options) as pipe:
            for _ in ("cold", "warm"):
                results = await together(pipe, mixed_requests())
                assert [result.tokens for result in results] == alone
            assert any(result.cached_tokens for result in results)
            assert bool(stats(pipe)["preemptions"]) == bool(pages)
            assert is_idle(pipe)
            if pages and "backend" not in options:
                assert not any(result.eager_steps for result in results)


@pytest.fixture(params=BACKENDS)
def pipes(request, tiny_vlm):
    """One that remembers, and one that does not."""
    with (
        load(tiny_vlm, backend=request.param, prefill_chunk=7, kv_pages=8) as cached,
        load(tiny_vlm, backend=request.param, cache=False) as uncached,
    ):
        yield cached, uncached


def cached_tokens(pipes, *args, **options):
    """Asks both, and checks that they agree."""
    cached, uncached = (pipe.generate(*args, max_tokens=10, **options) for pipe in pipes)
    assert (cached.tokens, uncached.cached_tokens) == (uncached.tokens, 0)
    return cached.cached_tokens


def encoder_runs(pipes):
    return stats(pipes[0], "vision_encoder")["runs"]


def test_a_second_question_runs_no_encoder_and_may_resume_inside_the_picture(pipes):
    assert cached_tokens(pipes, "first", images=[noise(0)]) == 0
    runs, ids = (
        encoder_runs(pipes),
        pipes[1].generate("", images=[noise(0)], max_tokens=1).input_ids,
    )
    assert IMAGE in ids[32:]
    assert cached_tokens(pipes, "second", images=[noise(0)]) == 32
    assert encoder_runs(pipes) == runs


def test_other_pictures_shapes_and_details_share_nothing_past_the_first_image_token(pipes):
    def ask(picture, **options):
        parts = [{"type": "text", "text": "x" * 40}, {"type": "image", "image": picture}]
        return cached_tokens(pipes, [{"role": "user", "content": parts}] * 2, **options)

    assert ask(noise(0)) == 0
    assert ask(noise(1)) == 32
    assert ask(noise(0).reshape(64, 48, 3)) == 32
    assert ask(noise(0), detail="low") == 32
    assert ask(noise(0), detail="low") > 64


def test_equal_ids_with_other_tensors_share_nothing(pipes):
    def ask(seed):
        features = np.random.default_rng(seed).normal(size=(4, 64))
        ids = [*token_ids(0, 40), *[IMAGE] * 4]
        return cached_tokens(pipes, input_ids=ids, tensors={"embedding.image_features": features})

    assert [ask(0), ask(1), ask(0)] == [0, 0, 32]


def test_a_wholly_cached_prompt_of_whole_pages(pipes):
    assert [cached_tokens(pipes, input_ids=token_ids(0, 64)) for _ in range(2)] == [0, 32]


def test_features_and_pages_may_be_evicted_apart(pipes):
    question = {"prompt": "what", "images": [noise(0)]}
    cached_tokens(pipes, **question)
    runs, encodings = encoder_runs(pipes), pipes[0]._driver.encodings

    cached_tokens(pipes, input_ids=token_ids(1, 240))  # fills the pool
    assert (cached_tokens(pipes, **question), encoder_runs(pipes)) == (0, runs)

    encodings.clear()
    assert (cached_tokens(pipes, **question), encoder_runs(pipes)) == (32, 2 * runs)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_placeholder_is_never_sampled(tmp_path, backend):
    checkpoint = write_idefics3(tmp_path / "checkpoint")
    folder = locate(checkpoint)
    [favourite] = plain_ort.greedy(folder, [1, 2], 1)
    weights = load_file(checkpoint / "model.safetensors")
    weights["lm_head.weight"][IMAGE] = 4 * weights["lm_head.weight"][favourite]
    save_file(weights, checkpoint / "model.safetensors")
    assert plain_ort.greedy(locate(checkpoint), [1, 2], 1) == [IMAGE]

    with load(checkpoint, backend=backend) as pipe:
        for options in ({}, {"temperature": 0.01}, {"temperature": 1, "top_k": 1}):
            tokens = pipe.generate(input_ids=[1, 2], max_tokens=20, seed=0, **options).tokens
            assert (tokens[0], len(tokens), IMAGE in tokens) == (favourite, 20, False)


def test_a_window_with_sinks_outgrows_the_pool_alike_on_both_back_ends(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "package")
    manifest = yaml.safe_load((folder / "inference_metadata.yaml").read_text())
    manifest["model"]["attention"] |= {"sliding_window": 40, "sink_tokens": 4}
    (folder / "inference_metadata.yaml").write_text(yaml.safe_dump(manifest))
    prompt, answers = token_ids(0, 20), []
    for backend in BACKENDS:
        with load(folder, backend=backend, kv_pages=4, prefill_chunk=16) as pipe:
            answers += [pipe.generate(input_ids=prompt, max_tokens=300).tokens for _ in range(2)]
    unwindowed = plain_ort.greedy(tiny_llama, prompt, 300)
    assert answers == [answers[0]] * 4
    assert len(answers[0]) == 300
    assert answers[0][:24] == unwindowed[:24]
    assert answers[0] != unwindowed
