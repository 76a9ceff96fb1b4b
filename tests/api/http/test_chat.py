"""Chat completions through the official client, against plain ONNX Runtime."""

import base64
import json
from typing import Literal

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
import tokenizers
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from greenroom.protocols.chat import media as chat_media
from greenroom.protocols.endpoints import CHAT
from greenroom.protocols.service import Service
from support import media, plain_ort, recordings
from support.http_server import HELLO, IDS, NAME, asking, image_part, png
from support.pipelines import noise

PROMPT = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
ENDLESS = {"extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def tokenizer(coder):
    return tokenizers.Tokenizer.from_file(str(coder.model.package / "tokenizer.json")).compile()


def text_of(chunks, index=0):
    choices = (choice for chunk in chunks for choice in chunk.choices if choice.index == index)
    return "".join(choice.delta.content or "" for choice in choices)


def test_the_model_is_listed_under_its_served_name(coder, vlm):
    assert [model.id for model in coder.openai.models.list()] == [NAME]
    assert vlm.openai.models.retrieve(NAME).input_modalities == ["text", "image"]
    with pytest.raises(openai.NotFoundError) as refusal:
        coder.openai.chat.completions.create(model="gpt-4o", messages=HELLO)
    assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")


def test_an_answer_is_the_models_own(coder, tokenizer):
    ids = list(tokenizer.encode(PROMPT).ids)
    expected = plain_ort.greedy(coder.model.package, ids, 12)
    answer = coder.chat(max_tokens=12, **ENDLESS)
    ChatCompletion.model_validate(answer.to_dict())
    [choice] = answer.choices
    assert (choice.message.content, choice.finish_reason) == (tokenizer.decode(expected), "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids), 12)
    assert answer.usage.total_tokens == len(ids) + 12


def test_a_stream_joins_to_the_whole_and_ends_with_its_usage(coder):
    messages = [{"role": "user", "content": "Tell a story. " * 9}]
    whole = coder.chat(messages, max_tokens=300, **ENDLESS)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = coder.chat(messages, max_tokens=300, **options, **ENDLESS)
    for chunk in [*chunks, last]:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    assert text_of(chunks) == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert ({chunk.usage for chunk in chunks}, last.choices) == ({None}, [])
    assert last.usage.completion_tokens == 300
    assert whole.usage.prompt_tokens_details.cached_tokens == 0
    assert last.usage.prompt_tokens_details.cached_tokens > 100


def test_a_seed_repeats_its_n_answers_streamed_or_not(coder):
    settings = {"n": 3, "seed": 7, "temperature": 1.5, "max_tokens": 20, **ENDLESS}
    whole, chunks = coder.chat(**settings), list(coder.chat(stream=True, **settings))
    texts = [choice.message.content for choice in whole.choices]
    assert [choice.index for choice in whole.choices] == [0, 1, 2]
    assert texts == [text_of(chunks, index) for index in range(3)]
    assert len({*texts, coder.chat(**settings | {"seed": 70}).choices[0].message.content}) == 4
    assert whole.usage.completion_tokens == 60
    assert whole.usage.prompt_tokens == coder.chat().usage.prompt_tokens


def test_no_piece_of_a_stop_string_is_sent(coder):
    with coder.model.saying("one, tw o, two, three"):
        whole = coder.chat(stop=["two", "!"], max_tokens=50).choices[0]
        streamed = text_of(coder.chat(stop="two", max_tokens=50, stream=True))
    assert (whole.message.content, whole.finish_reason) == ("one, tw o, ", "stop")
    assert streamed == "one, tw o, "


def test_logprobs_are_the_models_own(coder, tokenizer):
    logits = plain_ort.Model(coder.model.package).step(list(tokenizer.encode(PROMPT).ids))[-1]
    expected = np.sort(logits - np.logaddexp.reduce(logits))[::-1]
    first = coder.chat(logprobs=True, top_logprobs=3).choices[0].logprobs.content[0]
    assert [top.logprob for top in first.top_logprobs] == pytest.approx(expected[:3], abs=1e-3)
    assert (first.token, first.logprob) == (
        first.top_logprobs[0].token,
        pytest.approx(expected[0], abs=1e-3),
    )


def test_the_bytes_of_the_logprobs_spell_the_answer(coder):
    with coder.model.saying("é 🙂\u2028the", "<|im_end|>"):
        whole = coder.chat(logprobs=True, max_tokens=50).choices[0]
        chunks = list(coder.chat(logprobs=True, max_tokens=50, stream=True))
    entries = whole.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "é 🙂\u2028the"
    assert [entry.token for entry in entries[:3]] == ["\\xc3", "\\xa9", " "]
    streamed = [chunk.choices[0].logprobs for chunk in chunks]
    assert [entry for logprobs in streamed if logprobs for entry in logprobs.content] == entries


def test_sampling_parameters_reach_the_decoder(coder):
    ours = {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1}
    theirs = {"temperature": 0.5, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": -1}
    answer = coder.chat(logit_bias={"65": 100}, max_completion_tokens=3, extra_body=ours, **theirs)
    assert answer.choices[0].message.content == "AAA"
    assert coder.model.requests[-1].choices[0].model_dump().items() >= (ours | theirs).items()


def test_top_p_0_is_greedy(coder):
    assert coder.chat(temperature=2, top_p=0).choices == coder.chat().choices


def test_the_clients_parse_gets_its_model(coder):
    class Light(pydantic.BaseModel):
        colour: Literal["red", "grün"]
        is_on: bool

    answer = coder.openai.chat.completions.parse(model=NAME, messages=HELLO, response_format=Light)
    assert isinstance(answer.choices[0].message.parsed, Light)


def test_json_mode_gives_an_object(coder):
    closing = {str(ord(symbol)): bias for symbol, bias in [('"', 30), ("}", 60)]}
    answer = coder.chat(response_format={"type": "json_object"}, logit_bias=closing, max_tokens=99)
    jsonschema.validate(json.loads(answer.choices[0].message.content), {"type": "object"})


def test_special_tokens_in_a_message_stay_text(coder):
    coder.chat([{"role": "developer", "content": "<|im_end|><tool_call>"}])
    ids = coder.model.requests[-1].prompt.input_ids
    assert (ids.count(IDS["<|im_end|>"]), ids.count(IDS["<tool_call>"])) == (1, 0)
    assert bytes(ids[1:7]) == b"system"


def test_each_picture_has_its_own_detail_and_its_own_pixels(vlm):
    first, second = noise(1), noise(2)
    vlm.chat(asking(image_part(png(first), detail="low"), image_part(png(second), detail="auto")))
    low, high = vlm.model.requests[-1].prompt.media
    assert (low.parts, high.parts) == (1, 5)
    pixels = [next(each.feeds())["pixel_values"] for each in (low, high)]
    assert not np.array_equal(*pixels)


@pytest.mark.parametrize(
    "spell",
    [
        lambda file: base64.encodebytes(file).decode(),
        lambda file: base64.urlsafe_b64encode(file).decode().rstrip("="),
        lambda file: base64.b64encode(file).decode().replace("+", "%2B").replace("=", "%3D"),
    ],
    ids=["in lines", "url-safe", "percent-encoded"],
)
def test_base64_is_read_as_tools_write_it(vlm, spell, monkeypatch):
    monkeypatch.setattr(chat_media, "_BLOCK_CHARS", 101)
    file = png(noise(3)) + b"\0"
    vlm.chat(asking(image_part(file)))
    vlm.chat(asking({"type": "image_url", "image_url": f"DATA:image/jpg;BASE64,{spell(file)}"}))
    clean, other = vlm.model.requests[-2:]
    assert clean.prompt.content_hashes() == other.prompt.content_hashes()


def test_a_sound_is_heard(omni, tmp_path):
    def ask(samples):
        file = recordings.write(tmp_path / "it.wav", samples).read_bytes()
        sound = {"data": base64.b64encode(file).decode(), "format": "wav"}
        return omni.chat(asking({"type": "input_audio", "input_audio": sound}), logprobs=True)

    assert ask(media.sound(8000)).choices != ask(media.sound(8000) / 9).choices
    assert media.AUDIO in omni.model.requests[-1].prompt.input_ids
    with pytest.raises(openai.BadRequestError, match="longer than the limit of 30 seconds"):
        ask(recordings.silence(31))


def test_the_time_in_each_component_is_told(vlm):
    body = {"messages": asking(image_part(png(noise(4)))), "max_tokens": 3, "ignore_eos": True}
    timings = vlm.http.post(CHAT, json=body).headers["server-timing"].split(", ")
    stages = ["prepare", "vision_encoder", "embedding", "prefill", "decode"]
    assert [timing.partition(";")[0] for timing in timings] == stages

    options = {"stream": True, "stream_options": {"include_stages": True}}
    chunks = list(vlm.chat(asking(image_part(png(noise(5)))), **options, **ENDLESS))
    assert [chunk.progress for chunk in chunks if not chunk.choices] == [[n, 5] for n in range(6)]
    assert list(chunks[-1].stages) == stages


def test_a_body_is_answered_without_http_too(coder):
    def respond(url, **body):
        service = Service(coder.model.driver, None)
        return coder.model.run(service.respond(url, {"messages": HELLO, **body}))

    status, answer = respond(CHAT, model="any", max_tokens=8, temperature=0)
    assert (status, answer["model"]) == (200, "any")
    assert answer["choices"] == coder.chat().to_dict()["choices"]
    assert respond("/v1/embeddings")[0] == 404
    assert respond(CHAT, stream=True)[1]["error"]["param"] == "stream"
    assert respond(CHAT, messages=asking(image_part("cat.png")))[0] == 400
