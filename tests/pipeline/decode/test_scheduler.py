"""The scheduler against a model of the cache, in which a slot holds the prefix that wrote it."""

import random
from collections import Counter

import pytest

from greenroom import InputError, OverloadedError
from greenroom.kernels.plan import PAGE_TOKENS
from greenroom.pipeline.decode.cache.pages import FREED, PagePool
from greenroom.pipeline.decode.scheduler import MAX_QUEUED, Policy, Scheduler, Sequence


class World:
    def __init__(self, pages, **policy):
        self.policy = Policy(**{"context": 400, "batch": 4, "chunk": 50} | policy)
        self.scheduler = Scheduler(PagePool(pages), self.policy, lambda *_: None)
        self.slots = {}
        self.live = {}  # sequence: the length at which it ends
        self.finished = []

    def add(self, tokens, answer=5, media=()):
        sequence = Sequence(
            len(self.live) + len(self.finished), list(tokens), len(tokens), list(media)
        )
        self.scheduler.add(sequence)
        self.live[sequence] = min(len(tokens) + answer, self.scheduler.max_length)
        return sequence

    def end(self, sequence):
        self.scheduler.remove(sequence)
        del self.live[sequence]
        self.finished.append(sequence)

    def turn(self):
        for sequence in self.scheduler.next_decode():
            self._compute(sequence, 1)
        if prefill := self.scheduler.next_prefill():
            self._compute(*prefill)
        self.check_owners()

    def drain(self):
        for _ in range(20_000):
            if not self.live:
                return
            self.turn()
        pytest.fail("the scheduler makes no progress")

    def check_owners(self):
        pool = self.scheduler.pool
        held = Counter(page for s in self.live for page in s.pages if page != FREED)
        assert held == pool.holders
        assert sorted([*held, *pool.free, *pool.idle]) == list(range(pool.size))
        assert all(pool.is_published(page) for page, count in held.items() if count > 1)
        assert not any(sequence.pages for sequence in self.scheduler.waiting)

    def _compute(self, sequence, count):
        start, policy = sequence.computed, self.policy
        contents = self._contents(sequence)
        for position in range(start, start + count):
            page, offset = self._slot(sequence, position)
            assert not self.scheduler.pool.is_published(page)
            self.slots[page, offset] = contents[position]
        for position in range(start + count):
            if not policy.window or position < policy.sinks or position > start - policy.window:
                assert self.slots[self._slot(sequence, position)] == contents[position]
        self.scheduler.commit(sequence, count)
        self.scheduler.slide(sequence)
        if sequence.computed == len(sequence.tokens):
            sequence.tokens.append(contents[-1] % 3)
            if len(sequence.tokens) >= self.live[sequence]:
                self.end(sequence)

    @staticmethod
    def _contents(sequence):
        contents, media = [0], dict(sequence.media)
        for position, token in enumerate(sequence.tokens):
            contents.append(hash((contents[-1], token, *media.get(position, b""))))
        return contents[1:]

    @staticmethod
    def _slot(sequence, position):
        return sequence.pages[position // PAGE_TOKENS], position % PAGE_TOKENS


@pytest.mark.parametrize("seed", range(24))
def test_random_arrivals_cancels_rewinds_and_evictions(seed):
    rng = random.Random(seed)
    window = (
        {"window": rng.choice([1, 20, 70]), "sinks": rng.choice([0, 4, 40])} if seed % 2 else {}
    )
    world = World(rng.randint(7, 12), chunk=rng.choice([7, 32, 50]), **window)
    stems = [[rng.randrange(3) for _ in range(160)] for _ in range(3)]
    for _ in range(400):
        action, live = rng.random(), list(world.live)
        if action < 0.12:
            tokens = rng.choice(stems)[: rng.choice([1, 32, 64, rng.randint(1, 160)])]
            media = [(rng.choice([0, 40]), rng.choice([b"cat", b"dog"]))] * rng.randint(0, 1)
            world.add(tokens, rng.randint(1, 90), media)
        elif action < 0.15 and live:
            world.end(rng.choice(live))
        elif action < 0.2 and world.scheduler.running:
            sequence = rng.choice(world.scheduler.running)
            world.scheduler.rewind(sequence, rng.randint(1, len(sequence.tokens)))
        world.turn()
    world.drain()
    assert not world.scheduler.pool.holders
    assert any(sequence.cached_tokens for sequence in world.finished)


def test_the_youngest_is_preempted_and_all_finish_in_order():
    world = World(6, share_prefixes=False)
    sequences = [world.add([n] * 20, answer=100) for n in range(3)]
    world.drain()
    assert world.scheduler.preemptions > 0
    assert world.finished == sequences


def test_pages_are_shared_only_up_to_the_first_different_picture():
    world = World(20)
    cached = []
    for picture in (b"cat", b"dog", b"cat"):
        sequence = world.add([1] * 130, media=[(40, picture)])
        world.drain()
        cached.append(sequence.cached_tokens)
    assert cached == [0, 32, 128]


def test_a_window_lets_a_sequence_outgrow_the_pool():
    world = World(5, window=40, sinks=4, chunk=16)
    sequence = world.add([1] * 10, answer=380)
    world.drain()
    assert len(sequence.tokens) == 390


def test_an_answer_ends_when_it_has_filled_the_pool():
    world = World(2)
    sequence = world.add([1] * 10, answer=300)
    world.drain()
    assert len(sequence.tokens) == 64


@pytest.mark.parametrize(("pages", "limit"), [(100, "context holds 400"), (2, "pool holds 64")])
def test_a_long_prompt_is_refused_with_both_numbers(pages, limit):
    with pytest.raises(InputError, match=f"{400 if pages > 2 else 70} tokens.*{limit}"):
        World(pages).add([1] * (400 if pages > 2 else 70))


def test_the_queue_is_bounded():
    world = World(4)
    for _ in range(MAX_QUEUED):
        world.add([1])
    with pytest.raises(OverloadedError):
        world.add([1])
