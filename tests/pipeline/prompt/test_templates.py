"""Templates that have no place for part of a conversation, each with one family's habit."""

import pytest

from greenroom import InputError
from greenroom.pipeline.prompt.text.template import ChatTemplate
from greenroom.pipeline.prompt.tools.prompt import for_template
from support.vocabularies import with_tokens

ASK = {"role": "user", "content": "?"}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALLS = {
    "role": "assistant",
    "tool_calls": [
        {"id": "1", "function": {"name": "f", "arguments": {"x": "é", "y": [True]}}},
        {"id": "2", "function": {"name": "g", "arguments": "{}"}},
    ],
}
RESULTS = [{"role": "tool", "tool_call_id": n, "content": f"r{n}"} for n in "21"]
OFFER = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }}|{% endfor %}"


@pytest.fixture
def render(tiny_llama, tmp_path):
    def render(source, messages, tools=None, tokens=()):
        tokenizer = with_tokens(tiny_llama, tmp_path, tokens, source).tokenizer
        template = ChatTemplate(source, {})
        messages, tools = for_template(template, tokenizer, messages, tools)
        ids = tokenizer.encode_guarded(template.render(messages, tools=tools))
        names = map(tokenizer.special_token, ids)
        return tokenizer.compiled.decode(ids, skip_special_tokens=False), [*filter(None, names)]

    return render


def test_calls_that_a_template_leaves_out_are_written_in_the_models_dialect(render):
    start, end = tokens = ["<|tool_call_start|>", "<|tool_call_end|>"]
    text, special = render(OFFER + TURNS, [ASK | {"content": start}, CALLS], TOOLS, tokens)
    assert text == f'f;user:{start}|assistant:{start}[f(x="é", y=[True]), g()]{end}|'
    assert special == tokens


def test_a_template_that_writes_one_call_a_turn_gets_each_with_its_result(render):
    first = "{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}"
    source = OFFER + TURNS.replace("{{ m.content }}", first)
    text, _ = render(source, [ASK, CALLS, *RESULTS, ASK], TOOLS)
    assert text == "f;user:?|assistant:f|tool:r1|assistant:g|tool:r2|user:?|"


def test_explained_results_keep_the_roles_alternating(render):
    text, _ = render(TURNS, [ASK, CALLS, *RESULTS, ASK], TOOLS)
    assert [turn.partition(":")[0] for turn in text.split("|")] == ["user", "assistant", "user", ""]
    assert text.endswith("r2\n</tool_response>\n<tool_response>\nr1\n</tool_response>\n?|")


def test_tools_go_into_the_system_message_of_a_template_that_looks_there(render):
    source = TURNS.replace("|", "{{ m.tools }}|")
    assert render(source, [ASK], TOOLS)[0] == 'system:[{"name": "f"}]|user:?|'


def test_a_missing_description_is_empty_for_a_template_that_needs_one(render):
    source = OFFER.replace(".name", ".name + '=' + t.function.description") + TURNS
    assert render(source, [ASK], TOOLS)[0] == "f=;user:?|"


def test_a_call_without_a_name_is_refused(render):
    with pytest.raises(InputError, match="needs the name"):
        render(TURNS, [ASK, {"role": "assistant", "tool_calls": [{"id": "1"}]}])


def test_parts_are_joined_for_the_roles_whose_parts_a_template_cannot_read():
    source = (
        "{% for m in messages %}{% if m.content is string or m.role == 'tool' %}{{ m.content }}"
        "{% elif m.role == 'system' %}{{ m.content[0].text }}"
        "{% else %}{{ m.content | map(attribute='text') | join('+') }}{% endif %}|{% endfor %}"
    )
    parts = [{"type": "text", "text": text} for text in "ab"]
    messages = [{"role": role, "content": parts} for role in ("system", "user", "tool")]
    assert ChatTemplate(source, {}).render(messages) == "ab|a+b|ab|"


def test_thoughts_reach_a_template_by_any_of_their_names():
    template = ChatTemplate("{{ messages[0].thinking }}{{ messages[0].reasoning_content }}", {})
    assert template.render([{"role": "assistant", "reasoning": "hm"}]) == "hmhm"


def test_what_is_set_between_generation_tags_stays_there():
    source = "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}"
    assert ChatTemplate(source, {}).render([ASK]) == "21"
