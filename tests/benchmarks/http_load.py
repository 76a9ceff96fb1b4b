"""A client that sends a server as many streams at once as it is asked to."""

import asyncio
import json

import aiohttp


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
