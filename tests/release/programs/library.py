"""Ask, stream, constrain and transcribe from Python."""

import asyncio
import json
from pathlib import Path

import numpy as np
import onnx
import PIL.Image

import greenroom

Path("engine.yaml").write_text("""
precision: f32
in_process: true
components:
  decoder: {backend: native, memory_gib: 1}
  vision_encoder: {threads: 1}
""")
SHORT = {"max_tokens": 6, "ignore_eos": True}


def ask_about_pictures(pipe):
    result = pipe.generate("What is this?", images=["cat.png"], detail="low", **SHORT)
    assert (len(result.tokens), result.finish_reason) == (6, "length")
    assert (result.backend, result.device) == ("native", "cpu")
    assert (result.captured_steps, result.eager_steps) == (5, 0)
    assert min(result.first_token_s, result.decode_tok_s) > 0
    assert result.logprobs is None and result.fingerprint

    picture = PIL.Image.open("cat.png")
    for same in (Path("cat.png").read_bytes(), picture, np.asarray(picture)):
        parts = [{"type": "image", "image": same}, {"type": "text", "text": "What is this?"}]
        again = pipe.generate([{"role": "user", "content": parts}], detail="low", **SHORT)
        assert (again.input_ids, again.tokens) == (result.input_ids, result.tokens)
    assert again.cached_tokens > 0

    pieces = list(pipe.stream("What is this?", images=["cat.png"], max_pixels=64 * 64, **SHORT))
    done, total = [piece.progress for piece in pieces if piece.progress][-1]
    assert done <= total
    assert "".join(piece.text for piece in pieces) == pieces[-1].result.text


def sample(pipe):
    warm = {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "min_p": 0.01, **SHORT}
    warm |= {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.2}
    _, second = pipe.generate("A story", n=2, seed=7, **warm)
    assert pipe.generate("A story", seed=8, **warm).tokens == second.tokens
    pieces = list(pipe.stream("A story", n=2, seed=7, logprobs=1, **warm))
    assert [token for p in pieces if p.index == 1 for token in p.tokens] == second.tokens
    assert sum(len(piece.logprobs or []) for piece in pieces) == 12

    [best] = pipe.generate(input_ids=[3, 7], max_tokens=1, logprobs=2).logprobs
    assert (best["token"], best["logprob"]) == (best["top_tokens"][0], best["top_logprobs"][0])
    ended = pipe.generate("Hi", logit_bias={65: 100}, stop_tokens=[65], keep_special_tokens=True)
    assert (ended.tokens, ended.finish_reason) == ([65], "stop")


def constrain(pipe):
    assert json.loads(pipe.generate("Yes?", json_schema={"type": "boolean"}).text) in (True, False)
    assert pipe.generate("Count", regex="one, two", stop=",").text == "one"
    assert pipe.generate("Pick", grammar='start: "red" | "blue"').text in ("red", "blue")


async def ask_at_once(pipe):
    answers = await asyncio.gather(*(pipe.agenerate(text, **SHORT) for text in ("One", "Two")))
    assert "".join([piece.text async for piece in pipe.astream("Two", **SHORT)]) == answers[1].text


with greenroom.load("acme/viewer", revision="v2", config="engine.yaml", device="cpu") as pipe:
    ask_about_pictures(pipe)
    sample(pipe)
    constrain(pipe)
    asyncio.run(ask_at_once(pipe))


def shrink(content):
    if not isinstance(content, PIL.Image.Image):
        return None
    pixels = np.asarray(content.resize((32, 32))) / 255
    return {"pixel_values": pixels.transpose(2, 0, 1)[None]}, 4


small = {"max_context": 128, "kv_pages": 8, "prefill_chunk": 16, "threads": 1, "stuck_seconds": 600}
plain = {"in_process": True, "capture": False, "cache": False, "route_steps": True}
with greenroom.load("viewer", preprocessor=shrink, precision="int8", **small, **plain) as pipe:
    result = pipe.generate("What is this?", images=["cat.png"], **SHORT)
    assert (result.captured_steps, result.eager_steps) == (0, 5)
    inputs, _ = shrink(PIL.Image.open("cat.png").convert("RGB"))
    tensors = {"vision_encoder.pixel_values": inputs["pixel_values"].astype(np.float32)}
    assert pipe.generate(input_ids=result.input_ids, tensors=tensors, **SHORT).text == result.text

lengths = []


def measure(sound):
    lengths.append(len(sound.samples(16000, 30)))


with greenroom.load("omni", in_process=True, backend="ort", preprocessor=measure) as pipe:
    heard = pipe.generate("Who speaks?", audio=["talk.wav"], max_tokens=1)
    parts = [{"type": "audio", "audio": "talk.wav"}, {"type": "text", "text": "Who speaks?"}]
    tools = [{"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}]
    chat = [{"role": "user", "content": parts}]
    assert pipe.generate(chat, max_tokens=1).input_ids == heard.input_ids
    assert lengths == [48000, 48000]
    assert pipe.generate("Note it", tools=tools, max_tokens=1).backend == "ort"

with greenroom.load("counter", variant="q4", in_process=True) as pipe:
    assert pipe.generate(input_ids=[1, 2], max_tokens=3).tokens == [4, 8, 6]

with greenroom.load("listener", in_process=True) as pipe:
    transcript = pipe.transcribe("talk.wav", language="en", timestamps=True)
    assert (transcript.language, transcript.duration) == ("en", 3)
    assert transcript.text == "".join(segment.text for segment in transcript.segments) == "Hi"
    assert transcript.tokens == [t for segment in transcript.segments for t in segment.tokens]
    assert all(0 <= segment.start <= segment.end <= 3 for segment in transcript.segments)
    *_, last = pieces = list(pipe.stream_transcript(Path("talk.wav").read_bytes()))
    assert isinstance(last, greenroom.TranscriptPiece) and last.progress == (3, 3)
    assert [segment for piece in pieces for segment in piece.segments] == last.result.segments
    assert asyncio.run(pipe.atranscribe((np.zeros(8000), 8000))).text == ""

# Graphs of one's own, wired by a manifest.
GRAPHS = {
    "sensor": "(float[1, n] readings) => (float[1, 1] peak) { peak = ReduceMax(readings) }",
    "core": """(int64[1, new] tokens, float[1, 1] offset) => (float[1, new, 4] scores)
    <int64[1] last = {2}, float[4] digits = {0, 1, 2, 3}> {
        numbers = Cast<to = 1>(tokens)
        shifted = Add(numbers, offset)
        rows = Unsqueeze(shifted, last)
        gap = Sub(rows, digits)
        distance = Abs(gap)
        scores = Neg(distance)
    }""",
}
Path("own").mkdir()
for name, text in GRAPHS.items():
    graph = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {name} {text}')
    onnx.save(graph, f"own/{name}.onnx")
Path("own/inference_metadata.yaml").write_text("""
pipeline:
  models:
    sensor: {filename: sensor.onnx, type: encoder}
    core: {filename: core.onnx, type: decoder, io: {token_input: tokens, logits_output: scores}}
  dataflow: [{from: sensor.peak, to: core.offset}]
  strategy: {kind: autoregressive, decoder: core}
  phases: {sensor: {run_on: prompt_only}, core: {run_on: every_step}}
tokens: {eos_token_id: 3}
""")
with greenroom.load("own", in_process=True) as pipe:
    result = pipe.generate(input_ids=[0], tensors={"sensor.readings": [[0.5, 1.0]]})
    assert (result.tokens, result.finish_reason) == ([1, 2, 3], "stop")


def error_of(model, **options):
    try:
        greenroom.load(model, **options)
    except greenroom.GreenroomError as error:
        return type(error), error.retryable


assert error_of("viewer", precision="int3") == (greenroom.InputError, False)
assert error_of("no such folder") == (greenroom.ModelError, False)
assert greenroom.UnavailableError("").retryable and greenroom.OverloadedError("").retryable
