"""What a request costs past each limit, and at ten times the usual size.

The server runs in one process, so that process's peak is all the memory. It needs Linux.
"""

import base64
import io
import json
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.measuring import SMOLVLM, SPEECH, random_ids, unseen_photo
from greenroom.bench.memory import status_bytes
from support.services import served

REFUSAL_SECONDS, REFUSAL_MEGABYTES = 5, 1000
DENSE_MEGABYTES, REPEATS = 100, 5


def cost(service, work):
    """Seconds, and how many MB the server's memory rose by."""
    server = psutil.Process(service.process.pid)
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # resets the peak
    before, start = status_bytes(server, "VmRSS"), time.perf_counter()
    work()
    return time.perf_counter() - start, max(status_bytes(server, "VmHWM") - before, 0) / 1e6


def chat(content="Hi", **options):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **options}


def picture(image):
    image.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def too_large():
    deep = reduce(lambda inner, _: {"type": "array", "items": inner}, range(100), {})
    schema = {"type": "json_schema", "json_schema": {"name": "deep", "schema": deep}}
    part = {"type": "text", "text": "a"}
    bodies = {
        "A body of 65 MiB": chat("a" * (65 << 20)),
        "10,000,000 JSON values": chat([0] * 10**7),
        "4,000,001 characters": chat("a" * 4_000_001),
        "3,900,000 characters, for a context of 8,192": chat("a cat " * 650_000),
        "16,385 messages": {"messages": chat()["messages"] * 16_385},
        "300,000 parts, in 300 messages": {"messages": chat([part] * 1000)["messages"] * 300},
        "32,000 parts, for a context of 8,192": {"messages": chat([part] * 1000)["messages"] * 32},
        "65 pictures": chat([picture(Image.new("1", (8, 8)))] * 65),
        "A picture of 900,000,000 pixels": chat([picture(Image.new("1", (30_000, 30_000)))]),
        "64 pictures of 144,000,000 pixels": chat([picture(Image.new("1", (12_000, 12_000)))] * 64),
        "A schema nested 100 deep": chat(response_format=schema),
        "A regex of 2,000,000 characters": chat(regex="a" * 2_000_000),
        "`n` of 1,000,000": chat(n=10**6),
    }
    nested = {"JSON nested 100,000 deep": "[" * 100_000 + "]" * 100_000}
    return {name: json.dumps(body) for name, body in bodies.items()} | nested


def refused(service, body, path="chat/completions"):
    options = {"headers": {"content-type": "application/json"}, "timeout": REFUSAL_SECONDS}
    response = service.http.post(f"/v1/{path}", content=body, **options)
    assert response.status_code in (400, 413), response.text
    assert "memory" not in response.text.lower(), response.text


def dense_bodies():
    """SmolVLM's tokenizer makes a token of each of this character's four bytes."""
    text = "\U000f0000" * 3_900_000
    tool = {"type": "function", "function": {"name": "f", "description": text}}
    schema = {"type": "json_schema", "json_schema": {"schema": {"description": text}}}
    return {
        "A message": chat(text),
        "A message, as escapes": chat(text),
        "1,000 messages": {"messages": chat(text[:3900])["messages"] * 1000},
        "A tool": chat(tools=[tool]),
        "A schema": chat(response_format=schema),
        "A stop string": chat(stop=[text]),
        "A prompt": {"prompt": text},
        "100 prompts": {"prompt": [text[:39_000]] * 100},
        "A suffix": {"prompt": "a", "suffix": text},
        "Typed control tokens": chat("<image>" * 550_000),
        "One long word": chat("a" * 3_900_000),
    }


def dense_texts(service):
    """Each goes several times. What is kept counts from before the first of them all."""
    server = psutil.Process(service.process.pid)
    start = status_bytes(server, "VmRSS")
    print(f"| 3,900,000 characters, {REPEATS} times | Seconds | Peak, MB | Kept, MB |")
    print("|---|--:|--:|--:|")
    for name, body in dense_bodies().items():
        path = "completions" if "prompt" in body else "chat/completions"
        content = json.dumps(body, ensure_ascii="escapes" in name).encode()
        send = partial(refused, service, content, path)
        seconds, peak = map(max, zip(*(cost(service, send) for _ in range(REPEATS)), strict=True))
        time.sleep(1)  # the server trims its heap a moment after a refusal
        kept = (status_bytes(server, "VmRSS") - start) / 1e6
        print(f"| {name} | {seconds:.2f} | {peak:.0f} | {max(kept, 0):.0f} |", flush=True)
        assert max(peak, kept) < DENSE_MEGABYTES


def refusals(service):
    server = psutil.Process(service.process.pid)
    cap = status_bytes(server, "VmData") + REFUSAL_MEGABYTES * 10**6
    server.rlimit(psutil.RLIMIT_DATA, (cap, cap))
    costs = {
        name: cost(service, partial(refused, service, body)) for name, body in too_large().items()
    }
    print("| Refused | Seconds | MB |\n|---|--:|--:|")
    for name, (seconds, megabytes) in costs.items():
        print(f"| {name} | {seconds:.2f} | {megabytes:.0f} |")


def post(service, path, **request):
    service.http.post(f"/v1/{path}", **request).raise_for_status()


def tokens(service, count, answer=1):
    body = {"prompt": random_ids(count), "max_tokens": answer, "ignore_eos": True}
    post(service, "completions", json=body)


def pictures(service, count):
    parts = [picture(Image.fromarray(unseen_photo())) for _ in range(count)]
    post(service, "chat/completions", json=chat(parts))


def clients(service, count):
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(lambda _: tokens(service, 32, 64), range(count)))


def minutes(service, count):
    with wave.open(str(SPEECH)) as clip, wave.open(file := io.BytesIO(), "w") as long:
        samples = np.frombuffer(clip.readframes(clip.getnframes()), "<i2")
        long.setparams(clip.getparams())
        long.writeframes(np.resize(samples, 60 * count * clip.getframerate()).tobytes())
    post(service, "audio/transcriptions", files={"file": file.getvalue()})


def growth(service, title, work, usual):
    work(service, 1)
    costs = [cost(service, partial(work, service, size)) for size in (usual, 10 * usual)]
    seconds, megabytes = zip(*costs, strict=True)
    cells = "{:.1f} → {:.1f} | {:.0f} → {:.0f}".format(*seconds, *megabytes)
    print(f"| {usual} → {10 * usual:,} {title} | {cells} |", flush=True)


if __name__ == "__main__":
    flags = "--in-process", "--device", "cpu", "--no-cache"
    with served(SMOLVLM, *flags) as service:
        tokens(service, 1)
        dense_texts(service)
        print()
        refusals(service)
    print("\n| Size | Seconds | MB more |\n|---|--:|--:|")
    with served(SMOLVLM, *flags) as service:
        growth(service, "tokens of prompt", tokens, 500)
        growth(service, "pictures, at low detail", pictures, 2)
        growth(service, "clients, 64 tokens each", clients, 8)
    with served("openai/whisper-tiny", *flags) as service:
        growth(service, "minutes of speech", minutes, 1)
