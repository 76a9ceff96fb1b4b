"""Many clients over two models on Ray, while each model's decoder is killed in turn.

It fails on a 5xx, on an answer that falls short, and on a page of KV that is held or lost after.
"""

import argparse
import asyncio
import random
import time
from collections import Counter
from contextlib import suppress

import psutil

from benchmarks.http_load import session, stream
from benchmarks.measuring import SMOLVLM, random_ids, smollm
from support.pipelines import eventually
from support.services import served

NAMES = ("first", "second")

chance = random.Random(0)


def decoder_of(service, name):
    """It is the process that writes that deployment's log."""
    for child in psutil.Process(service.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if any(f"replica_greenroom_{name}.decoder_" in f.path for f in child.open_files()):
                return child
    raise LookupError(f"no process is {name}'s decoder")


def pools(service):
    states = ("held", "cached", "free")
    return {
        name: {state: int(service.metric("kv_pages", model=name, state=state)) for state in states}
        for name in NAMES
    }


async def load(service, args):
    async def client_life():
        while time.monotonic() < end:
            name = chance.choice(NAMES)
            hang_up_after = chance.uniform(0, 3) if chance.random() < 0.1 else None
            tokens = chance.choice(openings) + random_ids(chance.randrange(1, 40))
            length = chance.randrange(8, args.tokens)
            statuses[name][await stream(client, tokens, length, hang_up_after, model=name)] += 1

    async def killer():
        for name in NAMES:
            await asyncio.sleep(args.seconds / 3)
            decoder_of(service, name).kill()

    openings, statuses = [random_ids(64) for _ in range(8)], {name: Counter() for name in NAMES}
    end = time.monotonic() + args.seconds
    async with session(service) as client:
        await asyncio.gather(killer(), *(client_life() for _ in range(args.clients)))
    return statuses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs=2, default=[smollm("135M"), SMOLVLM])
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--tokens", type=int, default=96, help="The most in an answer.")
    args = parser.parse_args()
    with served(*args.models, *(f"--served-name={name}" for name in NAMES)) as service:
        assert (health := service.health())["status"] == "ready", health
        before = pools(service)
        statuses = asyncio.run(load(service, args))
        eventually(lambda: service.health()["status"] == "ready", 300)
        eventually(service.is_idle)
        after = pools(service)
        print(f"{args.clients} clients for {args.seconds} s")
        print("| Model | Statuses | Decoders lost | Failovers | Pages |\n|---|---|---|---|---|")
        losses = {name: service.metric("replicas_lost_total", model=name) for name in NAMES}
        for name in NAMES:
            moved = service.metric("failovers_total", model=name)
            cells = name, dict(statuses[name]), int(losses[name]), int(moved), after[name]
            print("|", " | ".join(map(str, cells)), "|")
    for name in NAMES:
        assert statuses[name].keys() <= {200, 499}
        assert statuses[name][200]
        assert losses[name] == 1
        assert sum(after[name].values()) == sum(before[name].values())


if __name__ == "__main__":
    main()
