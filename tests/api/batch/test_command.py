"""`greenroom batch` on a model in this process."""

import csv
import datetime
import json
import shutil
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from filelock import FileLock
from openai.types.chat import ChatCompletion
from PIL import Image

import greenroom
from greenroom.batch import run
from greenroom.batch.engines import answerer
from greenroom.batch.outcome import Outcome
from greenroom.batch.resume import progress
from greenroom.batch.resume.seal import sealed, unsealed
from greenroom.batch.storage import Location
from greenroom.pipeline.speech.transcript import Transcript, TranscriptPiece
from support.batches import prompts, read_jsonl, rows_of, saved_rows, write_jsonl, write_pages
from support.pipelines import eventually, noise
from support.real_models import package_or_skip
from support.recordings import REFERENCES

ENGINE = {"in_process": True, "device": "cpu", "threads": 1}


@pytest.fixture(scope="module")
def alone(tiny_vlm):
    """The text that a request gets by itself."""
    with greenroom.load(tiny_vlm, **ENGINE) as pipe:
        yield lambda *prompt, **options: pipe.generate(*prompt, max_tokens=6, **options).text


def picture(path, seed):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(noise(seed)).save(path)
    return path


def schema_file(folder, **properties):
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    (folder / "schema.json").write_text(json.dumps({"type": "object", **schema}))
    return "--json-schema=schema.json"


def test_a_table_keeps_its_columns_and_its_order(batch, alone, tiny_vlm, tmp_path):
    a, b = picture(tmp_path / "in/a.png", 1), picture(tmp_path / "in/b.png", 2)
    chat = [{"role": "user", "content": [{"type": "image", "image": "b.png"}]}]
    rows = [
        {"text": "mine", "prompt": "hi"},
        {"prompt": "hi", "image": ["a.png", "b.png"]},
        {"messages": chat},
        {"image": "a.png"},
    ]
    write_jsonl(tmp_path / "in/t.jsonl", rows)
    code, err = batch(tiny_vlm, "in/t.jsonl", "out.jsonl", "--prompt", "else")
    assert code == 0
    assert err.splitlines()[-1].startswith("[4 rows done, 0 failed, ")
    texts = [
        alone("hi"),
        alone("hi", images=[a, b]),
        alone([{"role": "user", "content": [{"type": "image"}]}], images=[b]),
        alone("else", images=[a]),
    ]
    assert len(set(texts)) == 4
    blank = dict.fromkeys(["text", "prompt", "image", "messages", "error"])
    assert read_jsonl(tmp_path / "out.jsonl") == [
        blank | row | {"answer_text": text, "finish_reason": "length"}
        for row, text in zip(rows, texts, strict=True)
    ]


def test_a_folder_gives_a_row_for_each_page(batch, alone, tiny_vlm, tmp_path):
    a = picture(tmp_path / "in/a.png", 1)
    write_pages(tmp_path / "in/b.tif", ["red", "blue"])
    for _ in range(2):  # the output lies in the input, and does not become part of it
        assert batch(tiny_vlm, "in", "in/out.parquet", "--prompt", "hi")[0] == 0
    red, blue = (Image.new("RGB", (72, 36), colour) for colour in ("red", "blue"))
    table = pq.read_table(tmp_path / "in/out.parquet").to_pydict()
    assert (table["file"], table["page"]) == (["a.png", "b.tif", "b.tif"], [None, 1, 2])
    assert table["text"] == [alone("hi", images=[image]) for image in (a, red, blue)]


def test_a_speech_model_transcribes_a_folder(batch, tmp_path):
    (tmp_path / "in").mkdir()
    shutil.copy(REFERENCES / "english.wav", tmp_path / "in")
    (tmp_path / "in/noise.mp3").write_bytes(b"not sound")
    model = package_or_skip("openai/whisper-tiny")
    assert batch(model, "in", "out.jsonl", "--precision=f32")[0] == 3
    heard, broken = read_jsonl(tmp_path / "out.jsonl")
    expected = json.loads((REFERENCES / "whisper.json").read_text(encoding="utf-8"))["cases"][0]
    assert heard["text"] == expected["text"].strip()
    assert "noise.mp3 is not audio" in broken["error"]


@pytest.mark.parametrize("is_old", [False, True])
def test_prompts_steer_speech_unless_they_did_not_when_the_batch_began(
    batch, tmp_path, monkeypatch, is_old
):
    asked = []

    async def stream(self, sound, options):
        asked.append((options.prompt, options.temperature))
        yield TranscriptPiece(segments=[], progress=(0, 0), result=Transcript.of([], None, 0))

    monkeypatch.setattr(answerer.Transcriber, "stream", stream)
    write_jsonl(tmp_path / "t.jsonl", [{"audio": "a.wav"}, {"audio": "b.wav", "prompt": "own"}])
    command = package_or_skip("openai/whisper-tiny"), "t.jsonl", "out.jsonl", "--prompt=all"
    shutil.copy(REFERENCES / "english.wav", tmp_path / "a.wav")
    assert batch(*command, "--temperature=0.5")[0] == 3
    if is_old:
        for file in tmp_path.glob("out.jsonl.progress/job*.json"):
            job = unsealed(json.loads(file.read_text()))
            del job["steers_speech"]
            file.write_text(json.dumps(sealed(job)))
        assert batch(*command, "--temperature=0.5")[0] == 3  # this run must not forget it
    shutil.copy(REFERENCES / "english.wav", tmp_path / "b.wav")
    assert batch(*command, "--temperature=0.5")[0] == 0
    assert asked == [("all", 0.5), ("", 0) if is_old else ("own", 0.5)]


def test_a_folder_gets_segments_and_subtitles_and_corrections_stay(batch, tmp_path, caplog):
    (tmp_path / "in/more").mkdir(parents=True)
    for name in ("talk.wav", "Talk.mp3", "more/a.b.wav"):
        shutil.copy(REFERENCES / "english.wav", tmp_path / "in" / name)
    command = package_or_skip("openai/whisper-tiny"), "in", "out.parquet", "--word-timestamps"
    folder = tmp_path / "out.parquet.subtitles"
    folder.mkdir()
    assert batch(*command, "--subtitles=srt")[0] == 2  # it is somebody else's
    folder.rmdir()
    assert batch(*command, "--subtitles=srt")[0] == 0
    files = [folder / name for name in ("more/a.b.srt", "Talk.mp3.srt", "talk.wav.srt")]
    [text] = {file.read_text() for file in files}
    assert text.startswith("1\n00:00:00,000 --> 00:00:02,")
    table = pq.read_table(tmp_path / "out.parquet")
    for row in table.to_pylist():
        said = [word["word"] for segment in row["segments"] for word in segment["words"]]
        assert "".join(said).strip() == row["text"] != ""

    files[0].unlink()
    files[1].write_text("corrected")
    assert batch(*command, "--subtitles=srt")[0] == 0
    assert [file.read_text() for file in files] == [text, "corrected", text]
    assert "Talk.mp3.srt has changed" in caplog.text
    assert pq.read_table(tmp_path / "out.parquet") == table


def test_parquet_keeps_the_types_of_its_columns(batch, tiny_llama, tmp_path):
    columns = {
        "prompt": pa.array(["a"]).dictionary_encode(),
        "when": pa.array([datetime.datetime(2020, 1, 2)], pa.timestamp("ns", "UTC")),
        "price": [Decimal("1.50")],
        "raw": [b"\xff"],
    }
    tensor = pa.FixedShapeTensorArray.from_numpy_ndarray(noise(0, 1, 2))
    pq.write_table(table := pa.table(columns | {"tensor": tensor}), tmp_path / "t.parquet")
    for output in ("out.parquet", "out.jsonl"):
        assert batch(tiny_llama, "t.parquet", output)[0] == 0
    assert pq.read_table(tmp_path / "out.parquet").select(table.column_names) == table
    [row] = read_jsonl(tmp_path / "out.jsonl")
    assert [row[name] for name in columns] == ["a", "2020-01-02T00:00:00+00:00", "1.50", "/w=="]


def test_fields_become_columns_and_never_formulas(batch, tiny_llama, tmp_path):
    (tmp_path / "t.csv").write_text("Phone;Prompt\n+44 20;hi\n")
    schema = schema_file(tmp_path, sum={"const": "=1+1"}, n={"const": -3})
    assert batch(tiny_llama, "t.csv", "out.csv", schema, "--max-tokens=64")[0] == 0
    with (tmp_path / "out.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["Phone", "prompt", "text", "sum", "n", "finish_reason", "error"],
            ["+44 20", "hi", '{"sum": "=1+1", "n": -3}', "'=1+1", "-3", "stop", ""],
        ]


def test_json_that_was_cut_short_is_an_error(batch, asked, tiny_llama, tmp_path):
    write_jsonl(tmp_path / "t.jsonl", prompts(1))
    for _ in range(2):
        assert batch(tiny_llama, "t.jsonl", "o.jsonl", schema_file(tmp_path, colour={}))[0] == 3
    [row] = read_jsonl(tmp_path / "o.jsonl")
    assert (row["colour"], row["error"]) == (None, "the JSON was cut short by the token limit")
    assert len(asked) == 1


def test_bad_rows_fail_alone_and_can_be_mended(batch, alone, asked, tiny_vlm, tmp_path):
    lines = ['{"prompt": "a"}', '{"prompt": ', '{"image": "late.png"}', '{"prompt": ["b"]}', "{}"]
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    code, err = batch(tiny_vlm, "t.jsonl", "out.jsonl")
    assert (code, "[1 row done, 4 failed" in err) == (3, True)
    assert "greenroom: line 3: cannot read" in err
    assert [row["error"] for row in read_jsonl(tmp_path / "out.jsonl")] == [
        None,
        "line 2: it is not JSON: Expecting value at column 11",
        f"cannot read {tmp_path}/late.png: there is no such file",
        "the prompt is a list, not text",
        "the row has no prompt, image or audio",
    ]

    late = picture(tmp_path / "late.png", 1)
    lines[1] = lines[3] = lines[4] = '{"prompt": "b"}'
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    asked.clear()
    code, err = batch(tiny_vlm, "t.jsonl", "out.jsonl")
    assert (code, len(asked), "5 rows done (1 of them earlier)" in err) == (0, 4, True)
    texts = [row["text"] for row in read_jsonl(tmp_path / "out.jsonl")]
    assert texts == [alone("a"), alone("b"), alone(images=[late]), alone("b"), alone("b")]


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.parquet"])
def test_half_a_character_is_answered_and_replaced(batch, alone, tiny_vlm, tmp_path, output):
    write_jsonl(tmp_path / "t.jsonl", [{"prompt": "Good morning \ud83d", "\udc00": ["\ud83d"]}])
    assert batch(tiny_vlm, "t.jsonl", output)[0] == 0
    [row] = rows_of(tmp_path / output)
    assert row.columns["prompt"] == "Good morning \ufffd"
    assert row.columns["\ufffd"] in (["\ufffd"], '["\ufffd"]')
    assert saved_rows(tmp_path / output)[0]["text"] == alone("Good morning \ufffd")


def test_half_a_character_in_a_body_is_replaced(batch, tiny_llama, tmp_path):
    bodies = {"cut \ud83d": {"prompt": "Hi \ud83d"}, "clean": {"prompt": "Hi \ufffd"}}
    lines = [{"custom_id": n, "url": "/v1/completions", "body": b} for n, b in bodies.items()]
    write_jsonl(tmp_path / "t.jsonl", lines)
    assert batch(tiny_llama, "t.jsonl", "out.jsonl", "--temperature=0")[0] == 0
    cut, clean = read_jsonl(tmp_path / "out.jsonl")
    assert cut["custom_id"] == "cut \ufffd"
    assert cut["response"]["body"]["choices"] == clean["response"]["body"]["choices"]


def test_openai_lines_give_openai_lines(batch, alone, tiny_vlm, tmp_path):
    def line(name, content="hi", url="/v1/chat/completions", **more):
        body = {"model": "gpt-4o", "messages": [{"role": "user", "content": content}], **more}
        return {"custom_id": name, "method": "POST", "url": url, "body": body}

    a = picture(tmp_path / "a.png", 1)
    lines = [
        line("plain"),
        line("own", temperature=1, seed=5),
        line("picture", [{"type": "image_url", "image_url": {"url": "a.png"}}]),
        line("wrong", temperature=9),
        line("plain"),
        line("url", url="/v1/embeddings"),
        line("cut", response_format={"type": "json_object"}, max_tokens=1),
        {"custom_id": "empty"},
    ]
    write_jsonl(tmp_path / "t.jsonl", lines)
    assert batch(tiny_vlm, "t.jsonl", "out.jsonl", "--temperature=0", "--detail=low")[0] == 3
    answers = read_jsonl(tmp_path / "out.jsonl")
    assert [each["custom_id"] for each in answers] == [each["custom_id"] for each in lines]
    statuses = [each["response"] and each["response"]["status_code"] for each in answers]
    assert statuses == [200, 200, 200, 400, None, 404, 200, None]
    assert [each["error"] is None for each in answers] == [True] * 3 + [False] * 5
    assert answers[4]["error"]["message"] == "line 5: its custom_id is also that of line 1"
    completions = [ChatCompletion.model_validate(each["response"]["body"]) for each in answers[:3]]
    assert [each.choices[0].message.content for each in completions] == [
        alone("hi"),
        alone("hi", temperature=1, seed=5),
        alone(images=[a], detail="low"),
    ]
    assert completions[0].model == str(tiny_vlm)


def test_a_store_serves_as_a_disk_does(batch, alone, asked, tiny_vlm, tmp_path):
    store = Location.of(f"mock:///{tmp_path.name}")  # Arrow's file system in memory
    store.make_folder()
    (store / "a.png").write_atomically(picture(tmp_path / "a.png", 1).read_bytes())
    (store / "t.csv").write_atomically(b"prompt,image\nhi,a.png\n")
    for _ in range(2):
        assert batch(tiny_vlm, store / "t.csv", store / "out.jsonl")[0] == 0
    row = json.loads((store / "out.jsonl").read(1 << 20))
    assert (row["text"], len(asked)) == (alone("hi", images=[tmp_path / "a.png"]), 1)


def test_an_interrupted_run_goes_on(batch, asked, tiny_llama, tmp_path, monkeypatch):
    write_jsonl(tmp_path / "t.jsonl", prompts(40))
    arguments = tiny_llama, "t.jsonl", "--temperature=1", "--seed=3"
    assert batch(*arguments, "whole.csv")[0] == 0

    with monkeypatch.context() as patch:
        answers = iter(range(10))

        def interrupt(*_):
            if next(answers) == 9:
                raise KeyboardInterrupt

        patch.setattr(run.Meter, "add", interrupt)
        assert batch(*arguments, "out.csv")[0] == 130
    assert len(saved_rows(tmp_path / "out.csv")) == 10
    assert not (tmp_path / "out.csv").exists()

    [part] = (tmp_path / "out.csv.progress").glob("part-*")
    part.write_bytes(part.read_bytes()[:-9])  # a damaged record is done again
    asked.clear()
    assert (batch(*arguments, "out.csv")[0], len(asked)) == (0, 31)
    assert (tmp_path / "out.csv").read_bytes() == (tmp_path / "whole.csv").read_bytes()


def test_answers_are_saved_while_the_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "SAVE_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_PART_BYTES", 150)
    (folder := tmp_path / "out.progress").mkdir()
    journal = progress.Journal(Location.of(folder))
    try:
        for count in range(1, 6):
            journal.add(str(count), "line 1", Outcome(text="a", finish_reason="stop"))
            eventually(lambda count=count: len(saved_rows(tmp_path / "out")) == count)
    finally:
        journal.close()
    assert len(list(folder.iterdir())) == 3


def test_a_model_that_is_gone_ends_the_run(batch, tiny_llama, tmp_path, monkeypatch):
    async def gone(*_):
        raise greenroom.UnavailableError("no decoder")

    monkeypatch.setattr(answerer.Answerer, "_generate", gone)
    monkeypatch.setattr(answerer, "_RETRY_SECONDS", (0,))
    write_jsonl(tmp_path / "t.jsonl", prompts(300))
    code, err = batch(tiny_llama, "t.jsonl", "out.jsonl")
    assert (code, err.splitlines()[-1]) == (
        1,
        "greenroom: no decoder; the same command goes on from here",
    )


def test_it_refuses_to_mix_results(batch, tiny_vlm, tiny_llama, tmp_path):
    rows = [{"prompt": "a", "image": "a.png"}, {"prompt": "b"}]
    write_jsonl(tmp_path / "t.jsonl", rows)
    write_jsonl(tmp_path / "changed.jsonl", [rows[0], {"prompt": "c"}])
    write_jsonl(tmp_path / "longer.jsonl", [*rows, {"prompt": "c"}])
    picture(tmp_path / "a.png", 1)
    assert batch(tiny_vlm, "t.jsonl", "out.jsonl")[0] == 0
    written = (tmp_path / "out.jsonl").read_bytes()

    def refusal(model, table, *flags):
        code, err = batch(model, table, "out.jsonl", *flags)
        assert (code, (tmp_path / "out.jsonl").read_bytes()) == (2, written)
        return err

    assert "another model" in refusal(tiny_llama, "t.jsonl")
    assert "another model or precision" in refusal(tiny_vlm, "t.jsonl", "--precision=f32")
    assert "(max_tokens was 6)" in refusal(tiny_vlm, "t.jsonl", "--max-tokens=7")
    assert "(seed was not given)" in refusal(tiny_vlm, "t.jsonl", "--seed=1")
    assert "another input (line 2," in refusal(tiny_vlm, "changed.jsonl")
    assert "another input (it had 2" in refusal(tiny_vlm, "longer.jsonl")
    assert batch(tiny_vlm, "t.jsonl", "out.jsonl", "--threads=2")[0] == 0
    picture(tmp_path / "a.png", 2)
    assert "another input (line 1," in refusal(tiny_vlm, "t.jsonl")

    job = tmp_path / "out.jsonl.progress/job.json"
    job.write_text(json.dumps(json.loads(job.read_text()) | {"greenroom_batch": 3}))
    assert "has format 3, and this greenroom reads up to format 2" in refusal(tiny_vlm, "t.jsonl")


def test_it_overwrites_nothing_that_it_did_not_write(batch, tiny_llama, tmp_path):
    table = write_jsonl(tmp_path / "t.jsonl", prompts(1))
    assert batch(tiny_llama, table, "edited.csv")[0] == 0
    (tmp_path / "way.csv.progress").mkdir()
    for name, output, cause in [
        ("mine.csv", "mine.csv", "already exists"),
        ("edited.csv", "edited.csv", "has changed since this batch wrote it"),
        ("way.csv.progress/job.json", "way.csv", "is in the way"),
    ]:
        (tmp_path / name).write_text("mine")
        code, err = batch(tiny_llama, table, output)
        assert (code, cause in err, (tmp_path / name).read_text()) == (2, True, "mine"), err
    assert batch(tiny_llama, table, table)[0] == 2


def test_a_file_that_appears_during_the_run_is_kept(batch, tiny_llama, tmp_path, monkeypatch):
    write_jsonl(tmp_path / "t.jsonl", prompts(1))
    monkeypatch.setattr(run.Meter, "add", lambda *_: (tmp_path / "out.csv").write_text("mine"))
    assert batch(tiny_llama, "t.jsonl", "out.csv")[0] == 2
    assert (tmp_path / "out.csv").read_text() == "mine"
    assert len(saved_rows(tmp_path / "out.csv")) == 1


def test_two_runs_cannot_share_an_output(batch, tiny_llama, tmp_path):
    write_jsonl(tmp_path / "t.jsonl", prompts(1))
    with FileLock(tmp_path / "out.csv.progress/.lock"):
        assert "another batch is writing" in batch(tiny_llama, "t.jsonl", "out.csv")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing.csv out.csv", "no such file or folder"),
        ("t.jsonl out.xlsx", "must end in .jsonl, .csv or .parquet"),
        ("t.jsonl out.csv --temperature=-1", "temperature"),
        ("t.jsonl out.csv --json-schema=bad.json", "the constraint is not valid"),
        ("t.jsonl out.csv --json-schema=wrapped.json", "give the schema itself"),
        ("t.jsonl out.csv --language=de", "language is for a model that transcribes"),
        ("other.jsonl out.csv", "no column named prompt or messages"),
        ("empty out.csv", "with --prompt"),
        ("empty out.csv --prompt=hi", "has no pictures, recordings or PDFs"),
        ("t.jsonl out.csv --pip", "needs --submit"),
        ("t.jsonl out.csv --submit=8265", "not a job server's URL"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(batch, tiny_llama, tmp_path, arguments, message):
    write_jsonl(tmp_path / "t.jsonl", prompts(1))
    write_jsonl(tmp_path / "other.jsonl", [{"question": "a"}])
    (tmp_path / "bad.json").write_text('{"type": "colour"}')
    (tmp_path / "wrapped.json").write_text('{"name": "a", "schema": {"type": "integer"}}')
    (tmp_path / "empty").mkdir()
    code, err = batch(tiny_llama, *arguments.split())
    assert (code, message in err, err.count("\n")) == (2, True, 1), err
    assert not list(tmp_path.glob("out*"))
