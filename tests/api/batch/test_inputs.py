import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from greenroom import InputError
from greenroom.batch.read import lines
from greenroom.batch.read.media import load_image
from greenroom.batch.rows import Question, files_named
from greenroom.batch.storage import Location
from support.batches import rows_of, write_pages

ROWS = [
    {"id": "007", "prompt": 'Café, "au lait"; or not?'},
    {"id": "8", "prompt": "two\nlines"},
]
CSV = 'id,prompt\n007,"Café, ""au lait""; or not?"\n8,"two\nlines"\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)

AS_SAVED = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "utf-16 big-endian": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n \n" + text.replace("\n", "\n\n", 1) + "\n\n").encode(),
    "pasted": lambda text: f"```\n{text}```\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "letter case": lambda text: text.replace("prompt", "PROMPT ").encode(),
}


@pytest.mark.parametrize("way", AS_SAVED)
@pytest.mark.parametrize(
    ("name", "text"), [("t.csv", CSV), ("t.JSONL", JSONL)], ids=["csv", "jsonl"]
)
def test_a_table_reads_the_same_however_it_was_saved(read, name, text, way):
    rows = read(name, AS_SAVED[way](text))
    assert [(row.columns, row.error) for row in rows] == [(row, None) for row in ROWS]


@pytest.mark.parametrize(
    "text",
    [
        'id;prompt\n007;"Café, ""au lait""; or not?"\n8;"two\nlines"\n',
        'id\tprompt\n007\t"Café, ""au lait""; or not?"\n8\t"two\nlines"\n',
        'id, prompt\n007, "Café, ""au lait""; or not?"\n8, "two\nlines"\n',
        f"sep=,\n{CSV}",
        f'"Questions; by topic, May",,\n,,\n{CSV}',
        CSV.replace("prompt\n", "prompt,,\n,,,\n") + ",,,\n",
        CSV.replace("\n8,", "\n\ufeffid,prompt\n8,"),
    ],
    ids=["semicolons", "tabs", "spaces", "sep", "title", "empty cells", "joined"],
)
def test_csv_dialects(read, text):
    assert [row.columns for row in read("t.csv", text)] == ROWS


@pytest.mark.parametrize(
    ("encoding", "prompts"),
    [
        ("cp1252", ["Où est la crêperie ?", "It\u2019s 5 € here", "Grüße"]),
        *(("cp1252", ["What is the capital of France?", short]) for short in ("£5 please", "20°C")),
        ("cp1252", ["Très bien, à demain"]),
        ("cp1252", [f"Is £{price} too much for lunch?" for price in range(20)]),
        ("cp1250", ["Příliš žluťoučký kůň úpěl ďábelské ódy"]),
        ("cp1251", ["Где ближайшая аптека?"]),
        ("cp932", ["一番近い駅はどこですか"]),
        ("gbk", ["最近的车站在哪里"]),
    ],
)
def test_a_code_page_gives_the_text_and_is_named(read, caplog, encoding, prompts):
    rows = read("t.csv", "\r\n".join(["prompt", *prompts]).encode(encoding))
    assert [(row.cells["prompt"], row.error) for row in rows] == [(p, None) for p in prompts]
    assert "t.csv is read as" in caplog.text


def test_plain_ascii_draws_no_warning(read, caplog):
    assert [row.cells["prompt"] for row in read("t.csv", b"prompt\nSay hi\n")] == ["Say hi"]
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(read, encoding):
    prompts = [*["plain " * 1000] * 100, "long " * 100_000 + "café"]
    rows = read("t.csv", "\n".join(["prompt", *prompts]).encode(encoding))
    assert [row.cells["prompt"] for row in rows] == prompts


def test_a_stray_byte_past_the_sample_spoils_only_its_own_row(read):
    *before, row, after = read(
        "t.csv", ("prompt\n" + "olé olé\n" * 4000).encode() + b"\xe9\nol\xc3\xa9"
    )
    assert "not valid utf-8" in row.error
    assert (before[0].cells, after.cells) == ({"prompt": "olé olé"}, {"prompt": "olé"})


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.text() | st.sampled_from(["<meta charset=cp1251>é", "\x1b$B"]), min_size=1))
def test_utf8_is_never_taken_for_anything_else(tmp_path_factory, prompts):
    path = tmp_path_factory.getbasetemp() / "written.jsonl"
    lines = (json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts)
    path.write_text("\n".join(lines), encoding="utf-8")
    assert [row.cells["prompt"] for row in rows_of(path)] == prompts


def test_the_key_that_is_spelled_right_is_asked(read):
    [row] = read("t.jsonl", '{"prompt": "b", "Prompt": "a"}')
    assert (row.cells, row.columns["Prompt"]) == ({"prompt": "b"}, "a")


def test_a_body_depends_on_its_pictures_and_its_recordings():
    links = {"image_url": {"url": "a.png"}, "audio_url": "b.wav"}
    parts = [{"type": kind, kind: link} for kind, link in links.items()]
    assert files_named({"body": {"messages": [{"content": parts}]}}) == ["a.png", "b.wav"]


def test_a_comma_is_text_in_a_table_of_one_column(read):
    rows = read("t.csv", 'Prompt\nWell, why?\n"So; ""how""?"\n')
    assert [row.columns["prompt"] for row in rows] == ["Well, why?", 'So; "how"?']


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.text("ab ,;\t\"\n'é\u2028", min_size=1).filter(str.strip), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
)
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("n", "prompt"), *enumerate(texts)])
    assert [row.columns["prompt"] for row in rows_of(path)] == texts


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("t.csv", b"1,one,too many", "it has 3 cells, and the header has 2"),
        ("t.csv", b'1,"half" quoted', "quotes do not match"),
        ("t.jsonl", b'{"prompt": "cut', "not JSON: Unterminated string at column 12"),
        ("t.jsonl", b"[1]", "not a JSON object"),
        ("t.jsonl", b'{"a":' * 200 + b"1" + b"}" * 200, "nested more than 128"),
        ("t.jsonl", b"[" * 100_000, "nested more than 128"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_spoils_only_its_own_row(read, name, bad, cause):
    head, good = (b"id,prompt", "0,olé") if name == "t.csv" else (b"", '{"prompt": "olé"}')
    before, row, after = read(name, b"\n".join([head, good.encode(), bad, good.encode()]))
    assert (row.place, cause in row.error) == ("line 3", True), row.error
    assert (before.error, after.error, after.cells) == (None, None, {"prompt": "olé"})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", 'id,prompt\n1,"open\n2,b\n3,c\n', "line 2: a quote is never closed"),
        ("t.csv", "id,question\n1,a\n", "has no column named prompt or messages"),
        ("t.csv", "title\nPrompt,prompt\n", "line 2: the column 'prompt' comes 2 times"),
        ("t.json", '[\n{"prompt": "a"}\n]', "line 1: this is one JSON document"),
        (
            "t.jsonl",
            ('{"a": "é"}\n' * 4000).encode("utf-16") + b"\0\xd8\n\0",
            "is not valid utf-16",
        ),
        ("t.parquet", "id,prompt", "cannot read .*t.parquet"),
        ("t.xlsx", "id,prompt", "is not an .xlsx workbook"),
        ("t.doc", "", "nor a .jsonl, .csv"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_trusted_is_refused(read, name, text, message):
    with pytest.raises(InputError, match=message):
        read(name, text)


def test_a_line_has_a_limit(read, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARS", 20)
    with pytest.raises(InputError, match="line 2: it is longer than the limit of 20"):
        read("t.csv", "prompt\n" + "x" * 21)


def test_parquet_keeps_its_types_and_its_embedded_pictures(tmp_path):
    picture = {"bytes": b"png", "path": "gone.png"}
    pq.write_table(pa.table({"Image": [picture], "n": pa.array([3], "int8")}), tmp_path / "t.pq")
    [row] = rows_of(tmp_path / "t.pq")
    assert row.columns == {"image": picture, "n": 3}
    assert load_image(row.cells["image"], Location.of(tmp_path), None) == b"png"


def test_a_cell_holds_any_number_of_pictures():
    def images(cell):
        return Question.of({"image": cell}).images

    assert images('["a.png", "b.png"]') == images(["a.png", "b.png"]) == ["a.png", "b.png"]
    assert images("[1] a.png") == ["[1] a.png"]
    assert images(" ") == images(None) == images(float("nan")) == []


def test_paths_are_relative_to_the_table(tmp_path):
    base = Location.of(tmp_path)
    assert base.find(" scans\\a b.png").path == f"{tmp_path}/scans/a b.png"
    assert base.find("../a.png").path == f"{tmp_path.parent}/a.png"
    assert base.find("/x/a.png").path == "/x/a.png"
    assert base.find("file:///x/a b%23.png").path == "/x/a b#.png"
    assert str(Location.of("file:///x/y/").find("a.png")) == "file:///x/y/a.png"


def test_an_unknown_scheme_is_named_without_its_password():
    with pytest.raises(InputError, match="cannot open nfs9://store/a") as refusal:
        Location.of("nfs9://me:secret@store/a?key=secret")
    assert "secret" not in str(refusal.value)


def test_a_folder_gives_a_row_for_each_file_and_page(tmp_path, caplog):
    (tmp_path / "sub").mkdir()
    for name in ("s10.PNG", "s2.jpg", "sub/a.mp3", ".hidden.png", "Thumbs.db", "notes.doc"):
        (tmp_path / name).touch()
    write_pages(tmp_path / "a.pdf", ["red", "blue"])
    write_pages(tmp_path / "b.tif", ["red", "blue"])
    (tmp_path / "c.pdf").write_bytes(b"%PDF-1.4 and no more")
    rows = rows_of(tmp_path)
    assert [row.place for row in rows] == [
        *("a.pdf, page 1", "a.pdf, page 2", "b.tif, page 1", "b.tif, page 2"),
        *("c.pdf", "s2.jpg", "s10.PNG", "sub/a.mp3"),
    ]
    assert rows[1].columns == {"file": "a.pdf", "page": 2}
    assert rows[4].error.startswith("c.pdf is damaged")
    assert rows[-1].cells == {"audio": "./sub/a.mp3"}
    assert "left out: 1, such as notes.doc" in caplog.text


def test_a_loop_of_links_is_refused(tmp_path):
    (tmp_path / "again").symlink_to(tmp_path)
    with pytest.raises(InputError, match="is there a loop"):
        rows_of(tmp_path)


@pytest.mark.parametrize(("name", "size"), [("d.pdf", (200, 100)), ("d.tiff", (72, 36))])
def test_each_page_is_drawn(tmp_path, name, size):
    write_pages(tmp_path / name, ["red", "blue"], compression="tiff_lzw")

    def drawn(page):
        return Image.open(io.BytesIO(load_image(name, Location.of(tmp_path), page)))

    for page, colour in {1: (255, 0, 0), "2": (0, 0, 255)}.items():
        assert drawn(page).size == size
        np.testing.assert_allclose(drawn(page).getpixel((20, 20)), colour, atol=3)
    with pytest.raises(InputError, match=f"{name} has 2 pages; a `page` column"):
        drawn(None)
    with pytest.raises(InputError, match=f"{name} has no page 3"):
        drawn(3)


def test_a_fax_gets_its_shape_and_a_poster_a_limit(tmp_path):
    write_pages(tmp_path / "fax.tif", ["white"], dpi=(200, 100))
    write_pages(tmp_path / "poster.pdf", ["white"], resolution=0.5)
    for name, size in {"fax.tif": (72, 72), "poster.pdf": (4096, 2048)}.items():
        assert Image.open(io.BytesIO(load_image(name, Location.of(tmp_path), 1))).size == size
