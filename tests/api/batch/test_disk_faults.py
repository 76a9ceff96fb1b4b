"""Damaged files and a full disk cost a batch no saved answer, and give no wrong one."""

import resource
import shutil
from contextlib import contextmanager

import pyarrow as pa
import pytest

from greenroom.batch import run
from greenroom.batch.engines import on_ray
from greenroom.batch.outcome import Outcome
from greenroom.batch.read.inputs import open_source
from greenroom.batch.resume.ledger import open_ledger
from greenroom.batch.resume.progress import Job, Journal, Progress
from greenroom.batch.storage import Location
from support.batches import prompts, saved_rows, write_jsonl


@contextmanager
def files_no_larger_than(size):
    """Python ignores SIGXFSZ, so a write past the limit fails as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("name", "old", "new", "redone"),
    [
        ("part-*", '"text": "', '"text": "x', 1),
        ("part-*", '"key": "', '"key": "0', 1),
        ("part-*", '"checksum"', '"checksun"', 1),
        ("job.json", '"max_tokens": 6', '"max_tokens": 7', 0),
        ("job.json", '"greenroom_batch": 2', '"greenroom_batch": 1', 0),
        ("job.copy.json", "{", "[", 0),
    ],
)
def test_only_a_damaged_row_is_made_again(
    batch, asked, tiny_llama, tmp_path, name, old, new, redone
):
    write_jsonl(tmp_path / "t.jsonl", prompts(3))
    assert batch(tiny_llama, "t.jsonl", "out.csv")[0] == 0
    clean = (tmp_path / "out.csv").read_bytes()
    [file] = (tmp_path / "out.csv.progress").glob(name)
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))

    assert (batch(tiny_llama, "t.jsonl", "out.csv")[0], len(asked)) == (0, 3 + redone)
    assert (tmp_path / "out.csv").read_bytes() == clean
    assert "damaged" not in batch(tiny_llama, "t.jsonl", "out.csv")[1]


def test_no_flipped_bit_changes_an_answer(tmp_path, generators):
    table = Location.of(write_jsonl(tmp_path / "t.jsonl", prompts(4)))
    source, job = open_source(table, table, needs_prompts=True), Job("model", {"seed": 1}, 4)
    answer = Outcome(text="12.5 €", value=12.5, finish_reason="stop", tokens=3)
    with open_ledger(source) as ledger:
        list(ledger.read_source())
        with (progress := Progress(Location.of(tmp_path / "clean"))).resumed(job, ledger):
            journal = Journal(progress.folder)
            for key, _ in ledger.pending():
                journal.add(key, "line 1", answer)
            journal.close()

    for number, random in enumerate(generators(40)):
        folder = shutil.copytree(progress.folder.path, tmp_path / f"{number}.progress")
        file = random.choice(sorted(folder.glob("[jp]*")))
        content = bytearray(file.read_bytes())
        content[random.integers(len(content))] ^= 1 << random.integers(8)
        file.write_bytes(content)
        with open_ledger(source) as ledger:
            list(ledger.read_source())
            with Progress(Location.of(tmp_path / str(number))).resumed(job, ledger):
                kept = [entry.outcome for entry in ledger.entries()]
        assert kept in ([answer] * count for count in (2, 3, 4))  # a line's end belongs to two


def test_a_row_that_is_damaged_in_the_spool_is_not_answered(tmp_path):
    spool = tmp_path / "spool"
    on_ray._write_spool([("a", {"prompt": "first"}), ("b", {"prompt": "second"})], spool)
    spool.write_bytes(spool.read_bytes().replace(b"first", b"fir5t"))
    worker = object.__new__(on_ray.AnswerSpooled)
    worker.answer = list
    assert worker(pa.concat_tables(on_ray._tables(spool)))["key"].to_pylist() == ["b"]


def test_no_output_is_written_with_a_row_missing(batch, tiny_llama, tmp_path, monkeypatch):
    write_jsonl(tmp_path / "t.jsonl", prompts(2))
    answer = run.answer_in_process
    monkeypatch.setattr(run, "answer_in_process", lambda *given: list(answer(*given))[1:])
    code, err = batch(tiny_llama, "t.jsonl", "out.csv")
    assert (code, "the same command goes on" in err) == (1, True)
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize(
    ("note", "message", "saved"),
    [
        (2_000_000, "cannot keep the rows in the temporary folder", 0),
        (100_000, "cannot write", 3),
    ],
    ids=["temporary", "output"],
)
def test_a_full_disk_is_one_line(batch, asked, tiny_llama, tmp_path, note, message, saved):
    write_jsonl(tmp_path / "t.jsonl", prompts(1))
    batch(tiny_llama, "t.jsonl", "warm.csv")  # the model's caches are written first
    write_jsonl(tmp_path / "t.jsonl", [row | {"note": "x" * note} for row in prompts(3)])
    with files_no_larger_than(200_000):
        code, err = batch(tiny_llama, "t.jsonl", "out.csv")
    assert (code, err.splitlines()[-1].startswith(f"greenroom: {message}")) == (1, True), err
    assert len(saved_rows(tmp_path / "out.csv")) == saved
    assert not list(tmp_path.glob("out.csv.progress/*.partial"))

    asked.clear()
    assert (batch(tiny_llama, "t.jsonl", "out.csv")[0], len(asked)) == (0, 3 - saved)
