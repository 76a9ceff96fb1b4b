"""Videos as files and in a column, and that column to a model that sees none."""

import hashlib

import greenroom
from support.batches import read_jsonl, saved_rows, write_jsonl
from support.videos import lossless


def test_files_columns_messages_and_openais_lines_get_one_answer(batch, tiny_watcher, tmp_path):
    (tmp_path / "in").mkdir()
    path = lossless(tmp_path / "in/a.MOV", 10)
    with greenroom.load(tiny_watcher, in_process=True, device="cpu") as pipe:
        expected = pipe.generate("?", videos=[path], fps=2, max_tokens=6).text

    def asking(kind, source):
        parts = [{"type": kind, kind: source}, {"type": "text", "text": "?"}]
        return [{"role": "user", "content": parts}]

    (tmp_path / "t.csv").write_text("Clips of May\n\nid,Video\n1,in/a.MOV\n")
    rows = [{"videos": ["in/a.MOV"]}, {"messages": asking("video", "in/a.MOV")}]
    write_jsonl(tmp_path / "t.jsonl", rows)
    for number, source in enumerate(["in", "in/a.MOV", "t.csv", "t.jsonl"]):
        assert batch(tiny_watcher, source, f"{number}.jsonl", "--prompt=?", "--fps=2")[0] == 0
        assert {row["text"] for row in read_jsonl(tmp_path / f"{number}.jsonl")} == {expected}

    body = {"messages": asking("video_url", {"url": "in/a.MOV"})}
    write_jsonl(
        tmp_path / "o.jsonl", [{"custom_id": "a", "url": "/v1/chat/completions", "body": body}]
    )
    assert batch(tiny_watcher, "o.jsonl", "out.jsonl", "--fps=2")[0] == 0
    [line] = read_jsonl(tmp_path / "out.jsonl")
    assert line["response"]["body"]["choices"][0]["message"]["content"] == expected

    lossless(path, 11)
    assert batch(tiny_watcher, "t.csv", "2.jsonl", "--prompt=?", "--fps=2")[0] == 2


def test_a_model_that_sees_none_copies_the_column_but_refuses_a_file(batch, tiny_vlm, tmp_path):
    lossless(tmp_path / "a.mov", 2)
    rows = [{"prompt": "?", "Video": "[Trailer]"}, {"prompt": "?", "video": "a.mov"}]
    write_jsonl(tmp_path / "t.jsonl", rows)
    assert batch(tiny_vlm, "t.jsonl", "out.jsonl")[0] == 3
    title, file = read_jsonl(tmp_path / "out.jsonl")
    assert (title["Video"], title["error"]) == ("[Trailer]", None)
    assert "this model takes no videos" in file["error"]
    assert "this model takes no videos" in batch(tiny_vlm, "a.mov", "one.jsonl", "--prompt=?")[1]

    # The key that progress was saved under when that column had no meaning.
    key = hashlib.sha256(ascii((1, rows[0], {"prompt": "?"}, [])).encode()).hexdigest()[:32]
    assert [row["key"] for row in saved_rows(tmp_path / "out.jsonl")] == [key]
