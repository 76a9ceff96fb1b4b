"""Which line of a CSV file is its header. No other line goes missing in silence."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from greenroom import InputError
from support.batches import rows_of


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ('prompt,"A\nB",c\r\nhi,1,2\r\n', [{"prompt": "hi", "A\nB": "1", "c": "2"}]),
        ('"A\nB";prompt\n1;hi\n', [{"A\nB": "1", "prompt": "hi"}]),
        ("prompt,\nhi,note\nho,\n", [{"prompt": "hi", "column_2": "note"}, {"prompt": "ho"}]),
        ("prompt\nPrompt\nhi\n", [{"prompt": "Prompt"}, {"prompt": "hi"}]),
        ("prompt, note\nhi\n", [{"prompt": "hi", "note": ""}]),
    ],
    ids=["wrapped", "wrapped first", "margin", "a row like the header", "short rows"],
)
def test_headers_that_could_mislead(read, text, rows):
    assert [(row.columns, row.error) for row in read("t.csv", text)] == [(r, None) for r in rows]


@pytest.mark.parametrize(
    "title",
    [
        "Prompt\n\n",
        "Messages,\n,\n",
        "Questions, May\n",
        "Questions\nfor the team\nof May\n",
        "Author,Ann\nDate,May\n\n",
    ],
)
def test_a_title_is_left_out_and_named(read, caplog, title):
    [row] = read("t.csv", f"{title}id,prompt\n1,hi\n")
    assert row.columns == {"id": "1", "prompt": "hi"}
    assert f"left out: '{title[:6]}" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "id,task,kind\n1,Greet me,chat\n2,Name a bird,prompt\n3,Name a lake,chat\n",
        "1,Name a bird,prompt\n2,Name a lake,chat\n",
        "task;kind\nName a bird;prompt\nName a lake;chat\n",
        "task,kind,by\n\nGreet me,chat,Ann\n\nName a bird,Prompt,Bo\n\nName a lake,chat,Cy\n",
        "id,kind\n1,chat\n\n2,prompt\n3,chat\n",
        "id;task\n1;Sort my calls, messages, letters\n2;Name a lake\n",
        "Sort my calls, messages, letters\nName a lake\n",
        "task\nGreet me\nName a bird\nprompt\nName a lake\n",
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(read, text):
    with pytest.raises(InputError, match="has no column named prompt or messages"):
        read("t.csv", text)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(
        st.lists(st.sampled_from(["Rank calls", "messages", "Prompt"]), min_size=1), max_size=4
    ),
    st.sampled_from([", ", "; ", " | "]),
)
def test_one_column_keeps_every_prompt(tmp_path_factory, phrases, comma):
    prompts = list(map(comma.join, phrases))
    (path := tmp_path_factory.getbasetemp() / "one.csv").write_text("\n".join(["prompt", *prompts]))
    assert [row.cells["prompt"] for row in rows_of(path)] == prompts


def test_a_repeat_of_the_header_is_named(read, caplog):
    assert len(read("t.csv", "prompt\nhi\nprompt\nho\n")) == 2
    assert "repeats of the header are left out: 1, such as line 3" in caplog.text
