"""The scheduler against a model of the cache, in which a place holds the prefix that wrote it."""

import random

import pytest

from greenroom import InputError, OverloadedError
from greenroom.kernels.plan import FULL, PAGE_TOKENS, RECURRENT, CacheGroup
from greenroom.pipeline.decode.cache.pool import FREED
from greenroom.pipeline.decode.scheduler import MAX_QUEUED, Policy, Scheduler
from greenroom.pipeline.decode.sequence import Sequence
from greenroom.pipeline.package.spans import Bidirectional
from support.blocks import check_owners

WINDOW = CacheGroup("window", 64)
PICTURES = Bidirectional("last_keys", frozenset([1]), 70)


class World:
    """With `runs_ahead`, each step is committed only after the next has been scheduled and run."""

    def __init__(self, blocks, runs_ahead=False, **policy):
        self.policy = Policy(**{"context": 600, "batch": 4, "chunk": 50, "wanted": 6} | policy)
        blocks = blocks if isinstance(blocks, dict) else {FULL: blocks}
        self.scheduler = Scheduler(blocks, self.policy, lambda lane: None)
        self.pools = {keeper.group: keeper.pool for keeper in self.scheduler.keepers}
        self.runs_ahead, self.flights, self.places = runs_ahead, [], {}
        self.live, self.finished = [], []
        self.truths = {}  # for each sequence, what every prefix of it comes to

    def add(self, tokens, answer=5, media=(), **fields):
        sequence = Sequence(len(self.truths), list(tokens), len(tokens), list(media), **fields)
        sequence.limit = len(tokens) + answer
        self.scheduler.add(sequence)
        truth, media = [0], dict(media)
        for position in range(sequence.limit):
            token = tokens[position] if position < len(tokens) else truth[-1] % 3
            span = next((span for span in sequence.spans if position in span), [position])
            seen = [byte for at in span for byte in media.get(at, b"")]
            truth.append(hash((truth[-1], token, span[-1], *seen)))
        self.truths[sequence] = truth
        self.live.append(sequence)
        return sequence

    def end(self, sequence):
        self.scheduler.remove(sequence)
        self.live.remove(sequence)
        self.finished.append(sequence)

    def turn(self):
        parts = self.scheduler.schedule()
        assert sum(len(part.scored) + part.draws for part in parts) <= self.policy.wanted
        assert sum(p.end - p.start for p in parts) <= self.policy.longest_part + self.policy.batch
        prompts = [range(p.start, p.end) for p in parts if p.start < p.sequence.prompt_len]
        if sum(map(len, prompts)) > self.policy.chunk:
            assert len(prompts) == 1 and any(prompts[0] in p.sequence.spans for p in parts)
        for part in parts:
            self._compute(part)
        self.flights += [parts] if parts else []
        while len(self.flights) > (self.runs_ahead and bool(parts)):
            for part in self.flights.pop(0):
                if not part.is_void:
                    self._commit(part)
        check_owners(self.scheduler)
        return parts

    def drain(self):
        for _ in range(20_000):
            if not self.live:
                return
            self.turn()
        pytest.fail("the scheduler makes no progress")

    def answer(self, tokens, **options):
        sequence = self.add(tokens, **options)
        self.drain()
        return sequence

    def _compute(self, part):
        sequence, truth = part.sequence, self.truths[part.sequence]
        assert not part.is_void
        assert not any(cut in span[1:] for cut in (part.start, part.end) for span in sequence.spans)
        for group, table in sequence.pages.items():
            for position in range(part.end if group.grows else 0):
                place = group, table[position // PAGE_TOKENS], position % PAGE_TOKENS
                if position >= part.start:
                    assert place[1] != FREED and not self.pools[group].is_published(place[1])
                    self.places[place] = truth[position + 1]
                elif not group.window or not group.sinks <= position <= part.start - group.window:
                    assert self.places[place] == truth[position + 1]
        if RECURRENT in self.pools:
            assert not part.start or self.places[sequence.states[part.start]] == truth[part.start]
            assert part.end in sequence.states
            for length, block in sequence.states.items():
                if length > part.start:
                    assert not self.pools[RECURRENT].is_published(block)
                    self.places[block] = truth[length]

    def _commit(self, part):
        sequence = part.sequence
        assert not part.scored or part.scored.start == sequence.unscored.start
        self.scheduler.commit(part)
        if part.draws:
            assert part.end == len(sequence.tokens) and not sequence.unscored
            sequence.tokens.append(self.truths[sequence][part.end] % 3)
            if len(sequence.tokens) >= sequence.limit:
                self.end(sequence)


@pytest.mark.parametrize("seed", range(36))
def test_random_arrivals_cancels_and_evictions(seed):
    rng = random.Random(seed)
    window = CacheGroup("window", rng.choice([2, 20, 70]), rng.choice([0, 4, 40]))
    cross = CacheGroup("cross", length=40)
    groups = [[FULL], [window], [FULL, window], [RECURRENT, FULL], [RECURRENT], [FULL, cross]][
        seed % 6
    ]
    blocks = {group: rng.randint(9, 20) + 9 * (group == RECURRENT) for group in groups}
    world = World(blocks, runs_ahead=seed >= 18, chunk=rng.choice([7, 32, 50]))
    stems = [[rng.randrange(3) for _ in range(160)] for _ in range(2)]
    for _ in range(300):
        action = rng.random()
        if action < 0.12:
            tokens = rng.choice(stems)[: rng.choice([1, 32, 64, rng.randint(1, 160)])]
            media = [(rng.choice([0, 40]), rng.choice([b"cat", b"dog"]))] * (rng.random() < 0.3)
            unscored = range(len(tokens) - 1 if action < 0.02 else 0)
            world.add(tokens, rng.randint(1, 90), media, unscored=unscored)
        elif action < 0.15 and world.live:
            world.end(rng.choice(world.live))
        world.turn()
    world.drain()
    assert not any(pool.holders for pool in world.pools.values())
    assert any(sequence.cached_tokens for sequence in world.finished)


@pytest.mark.parametrize("seed", range(16))
def test_random_spans_are_never_cut_nor_confused(seed):
    """Equal tokens may lie in spans of other lengths, or before other pictures of the same span."""
    rng = random.Random(seed)
    window = CacheGroup("window", rng.choice([2, 20, 70]))
    groups = [[FULL], [window], [FULL, window], [RECURRENT, FULL]][seed % 4]
    blocks = {group: rng.randint(9, 20) + 9 * (group == RECURRENT) for group in groups}
    world = World(blocks, runs_ahead=seed >= 8, chunk=rng.choice([7, 32, 100]), span=70)
    for _ in range(300):
        action = rng.random()
        if action < 0.12:
            first, size = rng.choice([0, 20, 32]), rng.choice([12, 32, 44, 70])
            second = [0, *[1] * 30] * rng.randint(0, 1)
            tokens = [0] * first + [1] * size + second + [0] * rng.choice([0, 1, 40])
            media = [(first + rng.choice([0, size - 1]), rng.choice([b"cat", b"dog"]))]
            world.add(tokens, rng.randint(1, 60), media, spans=PICTURES.spans_in(tokens))
        elif action < 0.15 and world.live:
            world.end(rng.choice(world.live))
        world.turn()
    world.drain()
    assert not any(pool.holders for pool in world.pools.values())
    assert any(sequence.cached_tokens for sequence in world.finished)


def test_a_span_waits_for_a_step_with_room_and_no_younger_prompt_passes_it():
    world = World(40, chunk=50, span=70)
    world.add([9] * 100, spans=[range(20, 90)])
    world.add([8] * 30)
    steps = [[(part.start, part.end) for part in world.turn()] for _ in range(3)]
    assert steps == [[(0, 20)], [(20, 90)], [(90, 100), (0, 30)]]


def test_one_step_takes_running_answers_and_several_prompts():
    world = World(40)
    world.add([9], answer=50)
    world.turn()
    for token in range(3):
        world.add([token] * 20)
    assert [(part.start, part.end) for part in world.turn()] == [(1, 2), (0, 20), (0, 20), (0, 10)]


def test_equal_prompts_that_arrive_together_are_computed_once():
    world = World(40, chunk=200)
    sequences = [world.add([1] * 70) for _ in range(3)]
    world.drain()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 64, 64]


@pytest.mark.parametrize("other", [RECURRENT, WINDOW], ids=lambda group: group.kind)
def test_where_a_model_with_sparse_state_can_go_on_from(other):
    world, prompt = World({FULL: 99, other: 99}, chunk=500), list(range(10, 365))
    first = world.answer(prompt, answer=100)
    assert world.answer([*first.tokens, 7]).cached_tokens == 448  # the end of its answer
    assert world.answer([*prompt, 7, 7]).cached_tokens == 352  # the end of its prompt
    assert world.answer([*prompt[:-9], *[7] * 20]).cached_tokens == 320  # a rewritten tail
    # The first to part from it earlier leaves a mark there for the next.
    assert [world.answer(prompt[:170] + [n] * 99).cached_tokens for n in (7, 8)] == [0, 160]


def test_many_conversations_keep_their_snapshots():
    world = World({FULL: 400, RECURRENT: 192}, batch=64, wanted=64)
    firsts = [world.answer([n] * 100, answer=60) for n in range(40)]
    assert {world.answer([*first.tokens, 7], answer=1).cached_tokens for first in firsts} == {128}


def test_without_pages_a_prompt_waits_only_for_its_equal():
    world = World({RECURRENT: 40}, chunk=500)
    for last in (1, 2, 3, 3):
        world.add([0] * 33 + [last] * 50)
    assert len(world.turn()) == 3


def test_an_answer_keeps_one_snapshot_however_long_it_is():
    world = World({FULL: 99, RECURRENT: 99})
    world.answer([1] * 10, answer=500)
    assert len(world.pools[RECURRENT].idle) == 1


def test_a_window_frees_its_pages_beside_layers_that_see_everything():
    world = World({FULL: 99, WINDOW: 99})
    world.answer([1] * 256, answer=257)
    used = {group: pool.size - len(pool.free) for group, pool in world.pools.items()}
    assert used == {FULL: 16, WINDOW: 4}  # two at the end of the prompt, and two of the answer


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
    world = World({CacheGroup("window", 40, 4): 5}, chunk=16)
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
        World(pages, context=400).add([1] * (400 if pages > 2 else 70))


def test_the_queue_is_bounded():
    world = World(4)
    for _ in range(MAX_QUEUED):
        world.add([1])
    with pytest.raises(OverloadedError):
        world.add([1])
