"""Ten times as many requests at once as the queue holds. The rest must get a 429, and quickly."""

import argparse
import asyncio
import statistics
import time
from collections import Counter

from benchmarks.http_load import session, stream
from benchmarks.measuring import random_ids, smollm
from support.pipelines import eventually
from support.services import served


async def flood(service, queue):
    async def timed():
        start = time.perf_counter()
        status = await stream(client, random_ids(32), 400)
        return status, time.perf_counter() - start

    count, statuses, waits = 10 * queue, Counter(), []
    async with session(service) as client:
        requests = [asyncio.create_task(timed()) for _ in range(count)]
        for request in asyncio.as_completed(requests):
            status, seconds = await request
            statuses[status] += 1
            waits += [seconds] * (status == 429)
            if statuses.total() == count - queue:  # the rest are in the queue
                break
        alone = [seconds for status, seconds in [await timed() for _ in range(50)] if status == 429]
        for request in requests:
            request.cancel()
        await asyncio.gather(*requests, return_exceptions=True)
    eventually(service.is_idle)
    print(f"\n{count} requests at once, for a queue of {queue}: {dict(statuses)}")
    print(f"A 429 took {statistics.median(waits):.2f} s in the median, {max(waits):.2f} s at most")
    print(f"Then {len(alone)} more, one at a time, took {statistics.median(alone):.3f} s each")
    assert statuses.keys() <= {200, 429}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-queue", type=int, default=96)
    queue = parser.parse_args().max_queue
    with served(smollm("135M"), "--max-queue", queue, "--speculate", "off") as service:
        asyncio.run(flood(service, queue))
