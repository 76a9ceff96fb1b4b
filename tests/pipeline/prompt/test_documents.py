"""A PDF or a TIFF in a prompt."""

import io

import numpy as np
import pytest
from PIL import Image

from greenroom import InputError
from greenroom.pipeline.prompt.messages import normalize
from support.pipelines import write_document

COLOURS = ["red", "lime", "blue"]


def brightest_channels(pictures):
    return [np.argmax(Image.open(io.BytesIO(each)).getpixel((9, 9))) for each in pictures]


@pytest.mark.parametrize(
    ("name", "pages", "expected"),
    [
        ("a.pdf", None, [0, 1, 2]),
        ("a.tiff", None, [0, 1, 2]),
        ("a.pdf", "3, 1 \u2013 2", [2, 0, 1]),
        ("a.pdf", "2-", [1, 2]),
        ("a.pdf", 2, [1]),
        ("a.tiff", range(1, 4, 2), [0, 2]),
    ],
)
def test_it_stands_for_its_pages(tmp_path, name, pages, expected):
    path = write_document(tmp_path / name, COLOURS)
    _, media = normalize("What?", {"image": [path]}, None, pages)
    assert brightest_channels(media["image"]) == expected


def test_its_pages_take_its_place_in_a_message(tmp_path):
    content = write_document(tmp_path / "a.pdf", COLOURS[:2]).read_bytes()
    picture, text = {"type": "image"}, {"type": "text", "text": "and"}
    chat = [{"role": "user", "content": [picture, text, picture]}]
    [message], media = normalize(chat, {"image": [content, "cat.png"]}, None)
    assert message["content"] == [picture, picture, text, picture]
    assert (brightest_channels(media["image"][:2]), media["image"][2]) == ([0, 1], "cat.png")


@pytest.mark.parametrize(
    ("pages", "problem"),
    [
        (None, "a.pdf would give 65 pages, and a prompt takes 64"),
        ("1-999999999", "a.pdf has no page 999999999: it has 65"),
        ("66-", "has no page 66"),
        *((wrong, "is not like 3, 1-4 or 5-") for wrong in (0, "", [], "3-2", "1,x", 1.5, True)),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(tmp_path, pages, problem):
    path = write_document(tmp_path / "a.pdf", ["red"] * 65)
    with pytest.raises(InputError, match=problem):
        normalize("What?", {"image": [path]}, None, pages)


def test_pages_are_not_ignored_for_want_of_a_document():
    with pytest.raises(InputError, match="pages of a PDF or a TIFF"):
        normalize("What?", {"image": ["cat.png"]}, None, "1")
