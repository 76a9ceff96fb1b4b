"""Parts of type `video_url`."""

import base64
from contextlib import closing

import openai
import pytest

import greenroom
from support.http_server import Model, asking, serving
from support.videos import lossless


@pytest.fixture(scope="module")
def watcher(tiny_watcher):
    with closing(Model(tiny_watcher)) as model, serving(model) as server:
        yield server


def video_part(source):
    if isinstance(source, bytes):
        source = f"data:video/mp4;base64,{base64.b64encode(source).decode()}"
    return {"type": "video_url", "video_url": {"url": source}}


def test_a_video_is_answered_as_in_python(watcher, tiny_watcher, tmp_path):
    path = lossless(tmp_path / "v.mov", 10)
    answer = watcher.chat(asking(video_part(path.read_bytes())), extra_body={"fps": 2})
    with greenroom.load(tiny_watcher, in_process=True, device="cpu", precision="f32") as pipe:
        expected = pipe.generate("What is it?", videos=[path], fps=2, max_tokens=8)
    assert answer.choices[0].message.content == expected.text
    assert answer.usage.prompt_tokens == len(expected.input_ids)
    assert watcher.model.requests[-1].prompt.media[0].parts == 4


def test_only_a_model_that_takes_video_says_so(watcher, vlm):
    found = [server.openai.models.list().data[0].input_modalities for server in (watcher, vlm)]
    assert found == [["text", "image", "video"], ["text", "image"]]
    with pytest.raises(openai.BadRequestError, match="this model takes no videos"):
        vlm.chat(asking(video_part(b"anything")))


def test_no_file_is_read_and_no_unlisted_host_is_asked(watcher, tmp_path):
    path = lossless(tmp_path / "v.mov", 2)
    for source, cause in [
        (str(path), "no files are read"),
        (path.as_uri(), "no files are read"),
        (f"{watcher.url}/v.mov", "fetches nothing from"),
        (f"ffconcat version 1.0\nfile {path}\n".encode(), "not video in a known format"),
        (path.read_bytes()[:-200], "video 1"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            watcher.chat(asking(video_part(source)))
    with pytest.raises(openai.BadRequestError, match="fps"):
        watcher.chat(extra_body={"fps": 0})
