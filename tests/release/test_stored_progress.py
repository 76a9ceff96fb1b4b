"""`stored/batch-N` is progress as format N was written, two rows of three. Never rewrite one."""

import shutil
from pathlib import Path

import pytest

from greenroom.batch.resume.progress import VERSION
from greenroom.batch.run import Batch, run_batch
from greenroom.batch.storage import Location
from greenroom.pipeline.options import EngineOptions
from support.batches import read_jsonl, saved_rows

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("name", ["table", "openai"])
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_batch_goes_on_from_its_second_row(tmp_path, version, name):
    folder = shutil.copytree(STORED / f"batch-{version}", tmp_path / "batch")
    [source], output = folder.glob(f"{name}.in.*"), folder / f"{name}.jsonl"
    earlier = saved_rows(output)
    batch = Batch(
        model=str(STORED / "package-1"),
        input=Location.of(source),
        output=Location.of(output),
        prompt=None,
        language=None,
        answer={"max_tokens": 4, "temperature": 0.5, "seed": 1},
        engine=EngineOptions(in_process=True, device="cpu", precision="f32"),
    )
    summary = run_batch(batch)
    assert (summary.done, summary.earlier, summary.failed) == (3, 2, 0)
    assert run_batch(batch).earlier == 3  # the old rows, too, are in today's format
    rows = read_jsonl(output)[:2]
    if name == "table":
        assert [row["text"] for row in rows] == [record["text"] for record in earlier]
    else:
        assert [row["response"]["body"] for row in rows] == [record["body"] for record in earlier]
