"""Decode with speculation over decode without, in turns, with equal tokens. For docs/speed.md."""

import argparse
import asyncio
import time
from functools import partial

from speed import in_turns, table

import greenroom

SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
CODE = '''import csv
from collections import defaultdict


def read_orders(path):
    """Read orders from a CSV file and group them by customer."""
    orders = defaultdict(list)
    with open(path, newline="") as handle:
        for row in csv.DictReader(handle):
            orders[row["customer"]].append(float(row["amount"]))
    return orders


def summarize(orders):
    """Return each customer's number of orders and their total."""
    summary = {}
    for customer, amounts in orders.items():
        summary[customer] = {"count": len(amounts), "total": round(sum(amounts), 2)}
    return summary
'''
TEXT = """Margaret Okonkwo is a senior structural engineer at Halvorsen Maritime Consulting in \
Rotterdam. Her email is m.okonkwo@halvorsen-maritime.nl and her phone number is +31 10 555 0142. \
Her colleague Daniel Ferreira is a junior naval architect at Halvorsen Maritime Consulting in \
Lisbon. His email is d.ferreira@halvorsen-maritime.nl and his phone number is +351 21 555 0178."""
FIELDS = ["name", "job_title", "company", "city", "email", "phone_number"]
PERSON = {
    "type": "object",
    "properties": {field: {"type": "string"} for field in FIELDS},
    "required": FIELDS,
    "additionalProperties": False,
}
EXTRACT = f"{TEXT}\n\nList each person as JSON, with {', '.join(FIELDS)}."
REQUESTS = {
    "repeating code": {"prompt": f"Repeat this code exactly.\n\n```python\n{CODE}```"},
    "editing code": {
        "prompt": f"```python\n{CODE}```\n\nRename `orders` to `sales`. Show the whole file."
    },
    "extracting JSON": {"prompt": EXTRACT},
    "extracting JSON, by a schema": {
        "prompt": EXTRACT,
        "json_schema": {"type": "array", "items": PERSON, "minItems": 2, "maxItems": 2},
    },
    "prose": {"prompt": "Explain to a curious child why the sea is salty."},
    "prose, sampled": {"prompt": "Write a short story about a night train.", "temperature": 0.8},
}


def compare(model, requests, arguments, **options):
    """`requests` are lists, of those that run at once."""
    answers = {}

    def speed(pipe, name):
        async def ask():
            usual = {"max_tokens": arguments.tokens, "temperature": 0, "seed": 0}
            return await asyncio.gather(*(pipe.agenerate(**usual | r) for r in requests[name]))

        began = time.perf_counter()
        results = answers[pipe] = asyncio.run(ask())
        if len(results) == 1:
            return results[0].decode_tok_s
        return sum(len(result.tokens) for result in results) / (time.perf_counter() - began)

    load = partial(greenroom.load, model, device="cpu", precision=arguments.precision)
    rows = {}
    with load(speculate="off", in_process=True) as off, load(in_process=True, **options) as on:
        for name in requests:
            speeds = in_turns({p: partial(speed, p, name) for p in (off, on)}, arguments.rounds)
            assert [r.tokens for r in answers[on]] == [r.tokens for r in answers[off]]
            kept, drafted = (
                sum(getattr(result, f"{count}_tokens") for result in answers[on])
                for count in ("accepted", "drafted")
            )
            ratio = f"{speeds[on]:.1f} / {speeds[off]:.1f} = {speeds[on] / speeds[off]:.2f}"
            rows[f"{name}: {kept} of {drafted} drafts kept"] = ratio
    table(f"{model}, tokens/s", rows)


def lookup(arguments):
    mixed = [*REQUESTS.values(), *({"prompt": f"What is {x}?"} for x in ("jazz", "a glacier"))]
    requests = {name: [request] for name, request in REQUESTS.items()} | {"eight mixed": mixed}
    chosen = {name: own for name, own in requests.items() if arguments.only in name}
    compare(SMOL.format("360M"), chosen, arguments)


def draft(arguments):
    compare(
        SMOL.format("1.7B"), {"prose": [REQUESTS["prose"]]}, arguments, draft=SMOL.format("135M")
    )


if __name__ == "__main__":
    suites = {suite.__name__: suite for suite in (lookup, draft)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="|".join(suites))
    parser.add_argument("--only", default="", help="a part of the requests' names")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--tokens", type=int, default=160, help="in an answer, at most")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.suites or suites:
        suites[name](arguments)
