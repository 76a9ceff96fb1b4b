"""A text far past the context is refused before most of it is tokenised."""

import contextlib
import gc
import weakref

import openai
import pytest

import greenroom
from greenroom.protocols.openai.chat_body import ChatBody
from greenroom.protocols.openai.completions import CompletionBody
from support.pipelines import eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

LONG = "🫠" * 500_000
TOOL = {"type": "function", "function": {"name": "f", "description": LONG}}


@pytest.mark.parametrize(
    "ask",
    [
        lambda server: server.chat([{"role": "user", "content": LONG}]),
        lambda server: server.chat([{"role": "user", "content": LONG[:500]}] * 1000),
        lambda server: server.chat(tools=[TOOL]),
        lambda server: server.complete(["a", LONG]),
        lambda server: server.complete("a", suffix=LONG),
    ],
    ids=["message", "messages", "tool", "prompts", "suffix"],
)
def test_only_its_start_is_tokenised(coder, monkeypatch, ask):
    tokenizer, sizes = coder.model.driver.builder.tokenizer, []
    encode = tokenizer.encode

    def noted(text, **options):
        sizes.append(len(text))
        return encode(text, **options)

    monkeypatch.setattr(tokenizer, "encode", noted)
    with pytest.raises(openai.BadRequestError, match="the context holds 100000") as refusal:
        ask(coder)
    assert refusal.value.code == "context_length_exceeded"
    assert 0 < sum(sizes) < len(LONG) / 5


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("stream", [False, True])
def test_a_refused_body_is_freed_without_the_collector(coder, no_collector, stream):
    def bodies():
        return sum(type(each) in (ChatBody, CompletionBody) for each in gc.get_objects())

    gc.collect()
    before = bodies()
    with pytest.raises(openai.BadRequestError):
        coder.chat([{"role": "user", "content": LONG}], stream=stream)
    with pytest.raises(openai.BadRequestError):
        coder.complete([LONG, LONG], stream=stream)
    eventually(lambda: bodies() <= before, seconds=10)


def test_and_so_is_a_prompt_from_python(tiny_llama, no_collector):
    class Watched(str):
        pass

    with greenroom.load(tiny_llama, in_process=True, threads=1) as pipe:
        watch = weakref.ref(prompt := Watched(LONG))
        with contextlib.suppress(greenroom.InputError):
            pipe.generate(prompt)
        del prompt
        eventually(lambda: watch() is None, seconds=10)
