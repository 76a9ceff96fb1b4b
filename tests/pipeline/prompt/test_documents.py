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


def page_of(*, content="", page="", catalogue="", more=()):
    """A drawing of one page of a PDF. `more` are its objects from number 5."""
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{catalogue}>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 72 72]/Contents 4 0 R{page}>>",
        f"<</Length {len(content)}>>stream\n{content}\nendstream",
        *more,
    ]
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    pdf = f"%PDF-1.7\n{body}trailer<</Root 1 0 R>>".encode()
    _, media = normalize("What?", {"image": [pdf]}, None)
    return np.asarray(Image.open(io.BytesIO(media["image"][0])).convert("L"))


@pytest.mark.parametrize("catalogue", ["/AcroForm<</Fields[5 0 R]>>", ""], ids=["whole", "merged"])
def test_what_a_form_was_filled_with_is_drawn(catalogue):
    field = "<</Subtype/Widget/FT/Tx/T(name)/F 4/Rect[0 0 72 36]/AP<</N 6 0 R>>>>"
    ink = "<</Subtype/Form/BBox[0 0 72 36]/Length 14>>stream\n0 0 72 36 re f\nendstream"
    drawing = page_of(page="/Annots[5 0 R]", catalogue=catalogue, more=[field, ink])
    assert (drawing < 128).mean() == pytest.approx(0.5, abs=0.03)


def test_a_form_that_only_a_script_can_draw_is_refused():
    with pytest.raises(InputError, match="dynamic XFA form"):
        page_of(catalogue="/NeedsRendering true/AcroForm<</Fields[]/XFA 4 0 R>>")


@pytest.mark.parametrize("letters", ["D55CAE00", "D55C"])
def test_text_in_a_font_that_is_not_embedded_is_drawn_or_refused(letters):
    font = "<</Type/Font/Subtype/Type0/Encoding/UniKS-UCS2-H/DescendantFonts[6 0 R]>>"
    korean = "<</Subtype/CIDFontType0/BaseFont/Batang/CIDSystemInfo<</Ordering(Korea1)>>>>"
    parts = {"page": "/Resources<</Font<</K 5 0 R>>>>", "more": [font, korean]}
    try:
        assert page_of(content=f"BT /K 40 Tf 9 9 Td <{letters}> Tj ET", **parts).min() < 128
    except InputError as error:  # on a machine without Korean fonts
        assert "no font here has '한'" in str(error)
    page_of(content=f"BT 3 Tr /K 40 Tf 9 9 Td <{letters}> Tj ET", **parts)  # a scan's unseen text
