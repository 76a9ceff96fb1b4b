from types import SimpleNamespace

import pytest

import greenroom
from greenroom.actors.driver.routing import Prefixes, choose, page_keys
from support.pipelines import token_ids

TOKENS = token_ids(0, 200)
KEYS = page_keys(TOKENS, [])


def decoder(load, pages_held):
    prefixes = Prefixes(100)
    prefixes.add(KEYS[:pages_held])
    return SimpleNamespace(load=load, prefixes=prefixes)


@pytest.mark.parametrize(
    ("decoders", "chosen"),
    [
        ([(3, 0), (1, 0), (1, 0)], 1),
        ([(0, 1), (4, 5), (0, 2)], 1),
        ([(0, 1), (5, 5), (0, 2)], 2),
        ([(40, 0), (50, 5)], 1),
        ([(40, 0), (60, 5)], 0),
    ],
)
def test_the_longest_prefix_wins_unless_its_decoder_is_much_busier(decoders, chosen):
    candidates = [decoder(*one) for one in decoders]
    assert choose(candidates, KEYS) is candidates[chosen]


def test_another_picture_is_another_prefix():
    prefixes = Prefixes(100)
    prefixes.add(page_keys(TOKENS, [(70, b"cat")]))
    assert prefixes.held(page_keys(TOKENS, [(70, b"dog")])) == 2


def test_no_more_is_remembered_than_the_decoder_can_keep():
    prefixes = Prefixes(8)
    prefixes.add(KEYS)
    prefixes.add(page_keys(token_ids(1, 200), []))
    assert prefixes.held(KEYS) == 2


def test_a_follow_up_finds_the_pages_of_its_prompt_and_of_its_answer(tiny_llama):
    def ask(tokens):
        return pipe.generate(input_ids=tokens, max_tokens=60, ignore_eos=True)

    with greenroom.load(tiny_llama, in_process=True, decoders=3) as pipe:
        turns = [ask(token_ids(seed, 10)) for seed in range(4)]
        follow_ups = [ask([*turn.input_ids, *turn.tokens, 1]) for turn in reversed(turns)]
        members = pipe._driver.pools["decoder"].members
        assert all(pipe._host.submit(each.check).result()["pages_cached"] for each in members)
    assert [result.cached_tokens for result in follow_ups] == [64] * 4
