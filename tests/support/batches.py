"""Inputs for batches, and reading what they write."""

import json

from PIL import Image

from greenroom.batch.read.inputs import open_source
from greenroom.batch.storage import Location


def rows_of(path, needs_prompts=True):
    location = Location.of(path)
    return list(open_source(location, location / "out", needs_prompts=needs_prompts).rows())


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path):
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))


def prompts(count):
    return [{"id": number, "prompt": f"Question {number}?"} for number in range(count)]


def write_pages(path, colours, **options):
    """A PDF or a TIFF, with a plain page of each colour."""
    first, *rest = (Image.new("RGB", (72, 36), colour) for colour in colours)
    first.save(path, save_all=True, append_images=rest, **options)
    return path


def saved_rows(output):
    """The records that are durable so far."""
    parts = output.with_name(f"{output.name}.progress").glob("part-*")
    return [record for part in parts for record in read_jsonl(part)]
