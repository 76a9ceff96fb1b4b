"""The service under load: the tables of docs/serving.md.

streams   tokens/s over HTTP, against the same model in this process, in turns
soak      many clients for minutes, some of which hang up; then no page may be held
flood     ten times the queue's limit at once; the refusals must be quick
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import aiohttp

import greenroom

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.pipelines import eventually
from support.services import served

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

chance = random.Random(0)


def prompt(length):
    return [chance.randrange(100, 40_000) for _ in range(length)]


def session(service):
    unlimited = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(service.url, connector=unlimited, timeout=aiohttp.ClientTimeout())


async def stream(client, tokens, length, hang_up_after=None, **more):
    """The status: 499 if we left, and 500 if the answer broke off or fell short."""
    body = {"prompt": tokens, "max_tokens": length, "ignore_eos": True, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}, **more}
    try:
        async with asyncio.timeout(hang_up_after):
            async with client.post("/v1/completions", json=body) as response:
                if response.status != 200:
                    return response.status
                events = [line async for line in response.content if line.startswith(b"data: {")]
    except TimeoutError:
        return 499
    usage = json.loads(events[-1].removeprefix(b"data: ")).get("usage") or {}
    return 200 if usage.get("completion_tokens") == length else 500


async def streams(service, args):
    async def over_http(tokens):
        assert await stream(client, tokens, args.tokens) == 200

    async def in_process(tokens):
        request = {"max_tokens": args.tokens, "ignore_eos": True, "temperature": 0}
        async for _ in pipe.astream(input_ids=tokens, **request):
            pass

    async def rate(ask, count):
        start = time.perf_counter()
        await asyncio.gather(*(ask(prompt(32)) for _ in range(count)))
        return count * args.tokens / (time.perf_counter() - start)

    print("\n| Streams | In process, tokens/s | Over HTTP | Kept |\n|---|---|---|---|")
    with greenroom.load(
        args.model, in_process=True, precision=args.precision, speculate="off"
    ) as pipe:
        async with session(service) as client:
            for count in (1, 8):
                rounds = [
                    (await rate(in_process, count), await rate(over_http, count))
                    for _ in range(args.rounds + 1)
                ]
                local, remote = map(statistics.median, zip(*rounds[1:], strict=True))
                print(
                    f"| {count} | {local:.0f} | {remote:.0f} | {remote / local:.0%} |", flush=True
                )


async def soak(service, args):
    async def client_life():
        while time.monotonic() < end:
            hang_up_after = chance.uniform(0, 3) if chance.random() < 0.1 else None
            tokens = chance.choice(openings) + prompt(chance.randrange(1, 40))
            statuses[await stream(client, tokens, chance.randrange(8, 96), hang_up_after)] += 1

    def pages():
        return {s: int(service.metric("kv_pages", state=s)) for s in ("held", "cached", "free")}

    openings, statuses, before = [prompt(64) for _ in range(8)], Counter(), pages()
    end = time.monotonic() + args.seconds
    async with session(service) as client:
        await asyncio.gather(*(client_life() for _ in range(args.clients)))
    eventually(service.is_idle)
    print(f"\n{args.clients} clients for {args.seconds} s: {dict(statuses)}; pages: {pages()}")
    assert statuses.keys() <= {200, 499}
    assert sum(pages().values()) == sum(before.values())


async def flood(service, args):
    async def timed():
        start = time.perf_counter()
        status = await stream(client, prompt(32), args.tokens)
        return status, time.perf_counter() - start

    count, statuses, waits = 10 * args.max_queue, Counter(), []
    async with session(service) as client:
        requests = [asyncio.create_task(timed()) for _ in range(count)]
        for request in asyncio.as_completed(requests):
            status, seconds = await request
            statuses[status] += 1
            waits += [seconds] * (status == 429)
            if statuses.total() == count - args.max_queue:  # the rest are in the queue
                break
        alone = [seconds for status, seconds in [await timed() for _ in range(50)] if status == 429]
        for request in requests:
            request.cancel()
        await asyncio.gather(*requests, return_exceptions=True)
    eventually(service.is_idle)
    print(f"\n{count} requests at once, for a queue of {args.max_queue}: {dict(statuses)}")
    print(f"A 429 took {statistics.median(waits):.2f} s in the median, {max(waits):.2f} s at most")
    print(f"Then {len(alone)} more, one at a time, took {statistics.median(alone):.3f} s each")
    assert statuses.keys() <= {200, 429}


def main():
    parts = {part.__name__: part for part in (streams, soak, flood)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--tokens", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--max-queue", type=int, default=96)
    args = parser.parse_args()
    flags = ["--precision", args.precision, "--max-queue", args.max_queue, "--speculate", "off"]
    with served(args.model, *flags) as service:
        for name in args.only:
            asyncio.run(parts[name](service, args))


if __name__ == "__main__":
    main()
