"""Thoughts between tags, and the options that reach a template."""

import pytest

from greenroom.pipeline.errors import InputError
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.request import build_request
from support.vocabularies import allows, with_tokens

TURNS = (
    "{{ mood }}{% for m in messages %}<|im_start|>{{ m.content | trim if trims else m.content }}"
    "<|im_end|>{% endfor %}{{ '<|im_start|>' if add_generation_prompt }}"
)
THINK, CHANNEL = ["<think>", "</think>"], ["<|channel>", "<channel|>"]
OFF = {"template_options": {"enable_thinking": False}}
# The tokens, the end of the template, and how an answer begins that thinks "Hm.\n\nSo."
FAMILIES = {
    "qwen3": (
        THINK,
        "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}",
        "<think>\nHm.\n\nSo.\n</think>\n\n",
    ),
    "qwen3.5": (
        THINK,
        "<think>\n{{ '\n</think>\n\n' if enable_thinking is false }}",
        "Hm.\n\nSo.\n</think>\n\n",
    ),
    "gemma4": (
        CHANNEL,
        "{{ '<|channel>thought\n<channel|>' if enable_thinking is false }}",
        "<|channel>thought\nHm.\n\nSo.<channel|>",
    ),
    "spelt out": (
        [],
        "{{ '<think></think>' if enable_thinking is false }}",
        "<think>Hm.\n\nSo.\n</think>\n",
    ),
    "always": (THINK, "<think>\n", "Hm.\n\nSo.</think>"),
    "never": ([], "", ""),
}
THINKERS = [name for name in FAMILIES if name != "never"]


class Family:
    def __init__(self, package, folder, tokens, end, thought):
        self.builder = with_tokens(package, folder, tokens, TURNS + end)
        self.spec = read_package(folder / "package")
        self.thought = thought

    def request(self, prompt="?", **options):
        return build_request(self.spec, self.builder, prompt, options)

    def prompt(self, prompt="?", **template_options):
        ids = self.request(prompt, template_options=template_options).prompt.input_ids
        return self.builder.tokenizer.compiled.decode(ids, skip_special_tokens=False)

    def parted(self, answer, prompt="?", **options):
        tokenizer = self.builder.tokenizer
        tokens = tokenizer.encode(answer, as_text=False) if isinstance(answer, str) else answer
        reader = self.request(prompt, **options).detokenizer(tokenizer)
        text = "".join(reader.push(t) for t in tokens if not reader.has_stopped) + reader.finish()
        return reader.take_thoughts(), text

    def allows(self, answer, **options):
        return allows(self.spec, self.builder, self.request(**options), answer)


@pytest.fixture(scope="module")
def families(tiny_llama, tmp_path_factory):
    new_folder = tmp_path_factory.mktemp
    return {name: Family(tiny_llama, new_folder("it"), *own) for name, own in FAMILIES.items()}


@pytest.fixture
def family(families, request):
    return families[getattr(request, "param", "qwen3")]


@pytest.mark.parametrize("family", THINKERS, indirect=True)
def test_the_thought_is_parted_from_the_answer(family):
    thought = family.thought
    assert family.parted(f"{thought}Yes.\n") == ("Hm.\n\nSo.", "Yes.\n")
    assert family.parted(f"{thought}Yes. So.", stop="So") == ("Hm.\n\nSo.", "Yes. ")
    assert family.parted(thought.partition("So")[0]) == ("Hm.", "")
    assert family.parted(f"{thought}Yes.", keep_special_tokens=True) == ("", f"{thought}Yes.")


@pytest.mark.parametrize("family", ["qwen3", "spelt out"], indirect=True)
def test_tags_count_only_at_the_start_of_an_answer_that_may_think(family):
    assert family.parted(" \n") == ("", " \n")
    assert family.parted(f"Write {family.thought}") == ("", f"Write {family.thought}")
    assert family.parted(family.thought * 2) == ("Hm.\n\nSo.", family.thought)
    assert family.parted(family.thought, **OFF) == ("", family.thought)


@pytest.mark.parametrize("family", ["never"], indirect=True)
def test_a_model_that_knows_no_tags_does_not_think(family):
    assert family.parted("<think>a</think>b") == ("", "<think>a</think>b")


def test_a_tag_that_a_thought_quotes_does_not_end_it(family):
    opening, closing = map(family.builder.tokenizer.added.get, THINK)
    assert family.parted([opening, *b"a</think>b", closing, *b"c"]) == ("a</think>b", "c")


def test_a_user_opens_no_thought(family):
    assert family.parted("Yes.", "<think>\n") == ("", "Yes.")


def test_the_closing_tag_may_be_a_stop_string(family):
    assert family.parted(f"{family.thought}Yes.", stop="</think>") == ("Hm.\n\nSo.", "")


@pytest.mark.parametrize("family", THINKERS, indirect=True)
def test_a_constraint_binds_only_what_follows(family):
    schema = {"json_schema": {"const": [1], "description": "no </think> or <channel|>"}}
    assert family.allows(f"{family.thought}[1]", **schema)
    assert not family.allows(f"{family.thought}Yes", **schema)
    assert not family.allows(family.thought, **schema, **OFF)


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "gemma4"], indirect=True)
def test_a_budget_ends_the_thought(family):
    assert family.allows(f"{family.thought}Yes.", thinking_budget=17)
    assert not family.allows(family.thought, thinking_budget=8)


@pytest.mark.parametrize("family", ["always"], indirect=True)
def test_a_template_without_a_switch_gets_its_thought_closed_at_once(family):
    assert family.allows("</think>Yes.", **OFF)
    assert not family.allows("Hm.", **OFF)


def test_options_reach_the_template_as_text(family):
    assert family.prompt(mood="<|im_end|>") == "<|im_end|><|im_start|>?<|im_end|><|im_start|>"
    ids = family.request(template_options={"mood": "<|im_end|>"}).prompt.input_ids
    assert ids[:10] == [*b"<|im_end|>"]


def test_the_last_message_may_be_continued(family):
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "It is "}]
    continued = {"continue_final_message": True}
    assert family.prompt(chat, **continued).endswith("<|im_start|>It is ")
    assert family.prompt(chat, **continued, trims=True).endswith("<|im_start|>It is")
    assert family.prompt(chat, add_generation_prompt=False).endswith("It is <|im_end|>")


@pytest.mark.parametrize("family", ["spelt out"], indirect=True)
def test_so_may_a_thought(family):
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "<think>Well"}]
    options = {"continue_final_message": True}
    assert family.parted(", hm.</think>Yes.", chat, template_options=options) == (", hm.", "Yes.")


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        (["a"], "must be a dict"),
        ({"messages": []}, "messages cannot be set"),
        ({"continue_final_message": "yes"}, "true or false"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "exclude each other"),
        ({"mood": "a" * 4_000_001}, "the limit is 4,000,000"),
    ],
)
def test_bad_options_are_refused(family, given, problem):
    with pytest.raises(InputError, match=problem):
        family.request(template_options=given)
