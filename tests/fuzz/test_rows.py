"""A batch's input with one fault is refused whole, or its rows end with answers or clear errors."""

import base64
import csv
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from greenroom import InputError
from greenroom.batch.run import Batch, run_batch
from greenroom.batch.storage import Location
from greenroom.pipeline.options import EngineOptions
from support import damage
from support.batches import write_pages
from support.pipelines import noise

ENGINE = EngineOptions(in_process=True, device="cpu", threads=1, kv_pages=16)
UNFORESEEN = re.compile(r"\w+Error\b|failed with")
CHAT = [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]
TABLE = [
    {"id": 1, "prompt": 'Well, "why"?', "image": "a.png"},
    {"id": 2, "prompt": "two\nlines", "image": "b.tiff", "page": 2},
    {"id": 3, "messages": CHAT},
]


def requests(picture):
    url = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
    parts = [{"type": "text", "text": "hi"}, {"type": "image_url", "image_url": {"url": url}}]
    chat = {"messages": [{"role": "user", "content": parts}], "response_format": {"type": "text"}}
    return [
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": chat},
        {"custom_id": "b", "url": "/v1/completions", "body": {"prompt": "hi", "logprobs": 1}},
    ]


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_csv(rows):
    writer = csv.DictWriter(text := io.StringIO(), ["id", "prompt", "image", "page", "messages"])
    writer.writeheader()
    writer.writerows(row | {"messages": json.dumps(CHAT) * ("messages" in row)} for row in rows)
    return text.getvalue().encode()


def as_parquet(rows):
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("kind", ["openai.jsonl", "table.jsonl", "table.csv", "table.parquet"])
def test_a_damaged_input(tiny_vlm, tmp_path, generators, kind):
    Image.fromarray(noise(0, 4, 4)).save(tmp_path / "a.png")
    write_pages(tmp_path / "b.tiff", ["red", "blue"])
    source, outcomes = tmp_path / kind, set()
    rows = requests((tmp_path / "a.png").read_bytes()) if "openai" in kind else TABLE
    spell = {".jsonl": as_jsonl, ".csv": as_csv, ".parquet": as_parquet}[source.suffix]
    for number, random in enumerate(generators(12)):
        if not number:
            source.write_bytes(spell(rows))
        elif spell is as_jsonl and number % 3:
            source.write_bytes(spell(damage.value(rows, random)))
        else:
            source.write_bytes(damage.data(spell(rows), random))
        form = "jsonl" if "openai" in kind else damage.pick(["jsonl", "csv", "parquet"], random)
        batch = Batch(
            model=str(tiny_vlm),
            input=Location.of(source),
            output=Location.of(tmp_path / f"{number}.{form}"),
            prompt=None,
            language=None,
            answer={"max_tokens": 1, "detail": "low"},
            engine=ENGINE,
        )
        try:
            summary = run_batch(batch)
        except InputError:
            outcomes.add("refused")
            continue
        assert batch.output.exists()
        assert not any(map(UNFORESEEN.search, summary.failures)), summary.failures
        outcomes.add("failed" if summary.failed else "answered")
    assert outcomes > {"answered"}
