"""Decode with speculation and without, which must give the same tokens."""

from functools import partial

from benchmarks.measuring import in_turns, load, parser_for, smollm
from benchmarks.report.results import record

ANSWER = 128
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
PEOPLE = {"type": "array", "items": PERSON, "minItems": 2, "maxItems": 2}
EDIT = f"```python\n{CODE}```\n\nRename `orders` to `sales`. Show the whole file."
PROSE = "Explain to a curious child why the sea is salty."
LOOKED_UP = {
    "Editing code": {"prompt": EDIT},
    "Extracting JSON": {"prompt": EXTRACT},
    "The same, held to a schema": {"prompt": EXTRACT, "json_schema": PEOPLE},
    "Prose": {"prompt": PROSE},
}
DRAFTED = {"Prose, drafted by the 135M": {"prompt": PROSE}}


def compare(off, on, work, request, rounds):
    def speed(pipe):
        results[pipe] = pipe.generate(**request, max_tokens=ANSWER, temperature=0)
        return results[pipe].decode_tok_s

    results = {}
    speeds = in_turns({"off": partial(speed, off), "on": partial(speed, on)}, rounds)
    assert results[on].tokens == results[off].tokens
    drafts = {"kept": results[on].accepted_tokens, "drafted": results[on].drafted_tokens}
    record("speculation", {"work": work}, rounds, **speeds, **drafts)


def warmed_up(**options):
    pipe = load(smollm("1.7B"), precision="int8", in_process=True, **options)
    pipe.generate("Hello", max_tokens=4)
    return pipe


if __name__ == "__main__":
    rounds = parser_for(__doc__, rounds=1).parse_args().rounds
    with warmed_up() as off:
        for draft, requests in {None: LOOKED_UP, smollm("135M"): DRAFTED}.items():
            with warmed_up(speculate="auto", draft=draft) as on:
                for work, request in requests.items():
                    compare(off, on, work, request, rounds)
