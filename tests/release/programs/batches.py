"""Answer a folder, a table and OpenAI's batch file, and read the results."""

import csv
import json
import subprocess
from pathlib import Path

import PIL.Image
import pyarrow.parquet


def batch(*arguments):
    return subprocess.run(["greenroom", "batch", *arguments, "--in-process"]).returncode


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


cat = PIL.Image.open("cat.png").convert("RGB").resize((64, 64))
Path("receipts").mkdir()
cat.save("receipts/a.jpg")
cat.save("receipts/b.pdf", save_all=True, append_images=[cat])
schema = {"type": "object", "properties": {"paid": {"type": "boolean"}}, "required": ["paid"]}
Path("receipt.json").write_text(json.dumps(schema | {"additionalProperties": False}))
flags = ["--prompt", "Is it paid?", "--json-schema", "receipt.json", "--detail", "low"]
assert batch("viewer", "receipts", "answers.parquet", *flags, "--max-tokens", "80") == 0
rows = pyarrow.parquet.read_table("answers.parquet").to_pylist()
assert [(row["file"], row["page"]) for row in rows] == [("a.jpg", None), ("b.pdf", 1), ("b.pdf", 2)]
for row in rows:
    assert json.loads(row["text"]) == {"paid": row["paid"]}
    assert (row["finish_reason"], row["error"]) == ("stop", None)
assert Path("answers.parquet.progress/job.json").exists()

hello = [{"role": "user", "content": "Hello"}]
table = [
    {"text": "mine", "prompt": "Hello"},
    {"messages": hello},
    {"prompt": "What is this?", "image": "receipts/b.pdf", "page": 2, "audio": "talk.wav"},
    {"prompt": "And this?", "image": "lost.png"},
]
write_lines("table.jsonl", table)
assert batch("omni", "table.jsonl", "table.csv", "--max-tokens", "4", "--detail", "low") == 3
with Path("table.csv").open(encoding="utf-8-sig", newline="") as file:
    rows = list(csv.DictReader(file))
assert (rows[0]["text"], rows[0]["answer_text"]) == ("mine", rows[1]["answer_text"])
assert [bool(row["error"]) for row in rows] == [False, False, False, True]

requests = [
    {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": hello, "regex": "Hi"}},
    {"custom_id": "b", "url": "/v1/completions", "body": {"prompt": "1, 2,", "regex": "3"}},
]
write_lines("requests.jsonl", [request | {"method": "POST"} for request in requests])
assert batch("writer", "requests.jsonl", "responses.jsonl") == 0
chat, completion = map(json.loads, Path("responses.jsonl").read_text().splitlines())
assert (chat["custom_id"], chat["error"], chat["response"]["status_code"]) == ("a", None, 200)
assert chat["id"] and chat["response"]["request_id"]
assert chat["response"]["body"]["choices"][0]["message"]["content"] == "Hi"
assert completion["response"]["body"]["choices"][0]["text"].strip() == "3"
