"""An .xlsx file gives the rows of the same table in CSV."""

import datetime
import io
import zipfile

import openpyxl
import pytest

from greenroom import InputError

SHEET = "xl/worksheets/sheet1.xml"


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def saved(book, *edits):
    """Each edit replaces some of the first sheet's XML, to write what openpyxl does not."""
    book.save(plain := io.BytesIO())
    source, edited = zipfile.ZipFile(plain), io.BytesIO()
    with zipfile.ZipFile(edited, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in source.namelist():
            content = source.read(name).decode()
            for old, new in edits if name == SHEET else ():
                assert old in content
                content = content.replace(old, new)
            archive.writestr(name, content)
    return edited.getvalue()


def test_cells_are_the_text_of_the_same_csv(read):
    rows = [
        ["Questions"],
        [],
        ["code", "Prompt", "when", "amount", "done"],
        [7, "Café_x000D_\nau lait?", datetime.date(2026, 3, 14), 0.1 + 0.2, True],
        [],
        ["08", 42, datetime.datetime(2026, 3, 14, 9, 30), 3.0, None, "aside"],
    ]
    book = workbook(one=rows)
    book["one"]["A4"].number_format = "00000"
    text = """code,prompt,when,amount,done,
00007,"Café\nau lait?",2026-03-14,0.3,TRUE
08,42,2026-03-14 09:30:00,3,,aside"""
    found = read("t.xlsx", saved(book, ('ref="A1:F6"', 'ref="A1"')))
    assert [row.columns for row in found] == [row.columns for row in read("t.csv", text)]
    assert [(row.place, row.error) for row in found] == [("row 4", None), ("row 6", None)]


def test_a_formula_gives_its_result_or_an_error(read):
    book = workbook(one=[["prompt", "n"], ["=1+1"], ["=2+2"], ["#N/A"], ["hi", "=3+3"]])
    rows = read("t.xlsx", saved(book, ("<f>1+1</f><v", "<f>1+1</f><v>2</v><x")))
    assert [row.columns["prompt"] for row in rows] == ["2", "=2+2", "#N/A", "hi"]
    assert [row.error for row in rows] == [
        None,
        "its prompt is a formula with no saved result; open the workbook and save it",
        "its prompt is the spreadsheet's error #N/A",
        None,
    ]
    assert rows[-1].columns["n"] == "=3+3"


def test_every_sheet_is_read_or_named(read, caplog):
    book = workbook(
        notes=[["Fill in a row for each question"]],
        may=[["id", "prompt"], [1, "a"]],
        blank=[],
        old=[["prompt"], ["b"]],
        june=[[None, "prompt"], [None, "c"]],
    )
    book["old"].sheet_state = "hidden"
    assert [(row.place, row.columns) for row in read("t.xlsx", saved(book))] == [
        ("sheet may, row 2", {"sheet": "may", "id": "1", "prompt": "a"}),
        ("sheet june, row 2", {"sheet": "june", "prompt": "c"}),
    ]
    assert [message.partition("t.xlsx, ")[2] for message in caplog.messages] == [
        "sheet notes is left out: it has no column named prompt or messages",
        "sheet old is left out: it is hidden",
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<sheetData>", "<sheetData>" + " " * (17 << 20), "unpacks to 17 MiB"),
        ('<row r="2"', '<row r="2000000000"', "more than the limit of 1,000 rows"),
        ("</sheetData>", "", "is damaged"),
        (">prompt<", ">task<", "has no column named prompt"),
    ],
    ids=["bomb", "rows", "damaged", "no header"],
)
def test_a_workbook_that_cannot_be_trusted_is_refused(read, monkeypatch, old, new, message):
    monkeypatch.setattr("greenroom.batch.read.xlsx.MAX_SHEET_ROWS", 1000)
    with pytest.raises(InputError, match=message):
        read("t.xlsx", saved(workbook(one=[["prompt"], ["hi"]]), (old, new)))
