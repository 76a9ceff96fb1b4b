"""Which sequences run, and on which pages. It sees integers and hashes, never a tensor.

Sequences start in order of arrival and prefill one at a time. When pages run out the youngest
gives up its own, and waits at the head of the queue, so the oldest always finishes.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from greenroom.kernels.plan import PAGE_TOKENS
from greenroom.pipeline.decode.cache.pages import FREED, PagePool, page_key
from greenroom.pipeline.errors import InputError, OverloadedError

MAX_QUEUED = 512
_SCORED_CHUNK = 64  # each of its tokens makes a row of logits as wide as the vocabulary


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(eq=False)
class Sequence:
    id: int
    tokens: list[int]
    prompt_len: int
    media: list[tuple[int, bytes]] = field(default_factory=list)  # first position, content hash
    waits_for_inputs: bool = False  # of its last token
    computed: int = 0  # positions whose KV is in `pages`
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its full pages, as far as needed yet
    cached_tokens: int | None = None  # found in the cache when it first started
    unscored: range = range(0)  # prompt positions whose logits are still wanted

    @property
    def prefill_end(self) -> int:
        """A generated last token is left for a decode step, also after a preemption."""
        return max(self.prompt_len, len(self.tokens) - 1)

    @property
    def is_prefilling(self) -> bool:
        return self.computed < self.prefill_end

    def key(self, page: int) -> bytes:
        while len(self.keys) <= page:
            span = range(len(self.keys) * PAGE_TOKENS, (len(self.keys) + 1) * PAGE_TOKENS)
            media = (b"%d:%b" % (start, digest) for start, digest in self.media if start in span)
            previous = self.keys[-1] if self.keys else b""
            self.keys.append(page_key(previous, self.tokens[span.start : span.stop], media))
        return self.keys[page]


@dataclass(frozen=True)
class Policy:
    context: int
    batch: int
    chunk: int
    share_prefixes: bool = True
    resumes: bool = True  # a sequence can go on from any position whose pages it has
    window: int | None = None
    sinks: int = 0


class Scheduler:
    """`on_rewind(sequence id, length)` tells the back end of KV that has been dropped."""

    def __init__(
        self, pool: PagePool, policy: Policy, on_rewind: Callable[[int, int], None]
    ) -> None:
        self.pool = pool
        self.policy = policy
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._on_rewind = on_rewind
        fits_any_length = self._peak_pages(policy.context) <= pool.size
        self.max_length = policy.context if fits_any_length else pool.size * PAGE_TOKENS

    def add(self, sequence: Sequence) -> None:
        check_length(len(sequence.tokens), self.policy.context, self.max_length)
        is_resumed = len(sequence.tokens) > sequence.prompt_len  # it was let in once already
        if len(self.waiting) >= MAX_QUEUED and not is_resumed:
            raise OverloadedError(f"the queue is full: {MAX_QUEUED} requests are waiting")
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
        else:
            self.waiting.remove(sequence)
        self._truncate(sequence, 0)

    def next_decode(self) -> list[Sequence]:
        """The sequences that can take one step, each with room for it."""
        batch = []
        for sequence in self.running:  # preemption pops from the end, which iteration allows
            is_ready = not (sequence.is_prefilling or sequence.waits_for_inputs)
            if is_ready and self._make_room(sequence, sequence.computed + 1):
                batch.append(sequence)
        return batch

    def next_prefill(self) -> tuple[Sequence, int] | None:
        """A sequence and how many of its tokens to prefill now."""
        if not any(sequence.is_prefilling for sequence in self.running):
            self._admit()
        sequence = next((s for s in self.running if s.is_prefilling), None)
        if sequence is None:
            return None
        # Generated tokens get their inputs from elsewhere, so no chunk spans the prompt's end.
        in_prompt = sequence.computed < sequence.prompt_len
        end = sequence.prompt_len if in_prompt else sequence.prefill_end
        chunk = min(self.policy.chunk, _SCORED_CHUNK) if sequence.unscored else self.policy.chunk
        end = min(end, sequence.computed + chunk)
        return (sequence, end - sequence.computed) if self._make_room(sequence, end) else None

    def commit(self, sequence: Sequence, count: int) -> None:
        """Record that `count` more positions are computed, and offer the pages that they filled."""
        start = sequence.computed
        sequence.computed += count
        if self.policy.share_prefixes:
            for page in range(start // PAGE_TOKENS, sequence.computed // PAGE_TOKENS):
                self.pool.publish(sequence.pages[page], sequence.key(page))

    def slide(self, sequence: Sequence) -> None:
        """Free the pages that no layer will see again."""
        for page in self._hidden_pages(sequence.computed):
            if sequence.pages[page] != FREED:
                self.pool.release([sequence.pages[page]])
                sequence.pages[page] = FREED

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Keep only the first `length` tokens. What cannot be kept of their KV is recomputed."""
        del sequence.tokens[length:], sequence.keys[length // PAGE_TOKENS :]
        sequence.prompt_len = min(sequence.prompt_len, length)
        sequence.waits_for_inputs = False
        kept = min(sequence.computed, length - 1)
        if kept % PAGE_TOKENS and self.pool.is_published(sequence.pages[kept // PAGE_TOKENS]):
            kept -= kept % PAGE_TOKENS
        hidden = self._hidden_pages(kept)
        needed = (sequence.pages[i] for i in range(pages_for(kept)) if i not in hidden)
        is_lost = FREED in needed or (kept < sequence.computed and not self.policy.resumes)
        self._truncate(sequence, 0 if is_lost else kept)

    def _hidden_pages(self, position: int) -> range:
        if self.policy.window is None:
            return range(0)
        oldest_seen = position - self.policy.window + 1
        return range(pages_for(self.policy.sinks), oldest_seen // PAGE_TOKENS)

    def _peak_pages(self, length: int) -> int:
        window, sinks, chunk = self.policy.window, self.policy.sinks, self.policy.chunk
        if window is None:
            return pages_for(length)
        return min(pages_for(length), pages_for(sinks) + pages_for(window + chunk) + 1)

    def _admit(self) -> None:
        if not self.waiting or len(self.running) >= self.policy.batch:
            return
        sequence = self.waiting[0]
        hits = self._cached_prefix(sequence)
        hidden = self._hidden_pages(len(hits) * PAGE_TOKENS)
        shared = sum(page in self.pool.holders for i, page in enumerate(hits) if i not in hidden)
        # One spare page for each running sequence, or the newcomer would soon be preempted.
        needed = self._peak_pages(len(sequence.tokens)) - shared + len(self.running)
        if self.running and needed > self.pool.available:
            return
        self.running.append(self.waiting.popleft())
        for page in hits:
            self.pool.hold(page)
        sequence.pages, sequence.computed = hits, len(hits) * PAGE_TOKENS
        self.slide(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        """The last token is always computed, for its logits, and so are those to be scored."""
        pages: list[int] = []
        usable = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        for number in range(usable // PAGE_TOKENS * self.policy.share_prefixes):
            if (page := self.pool.find(sequence.key(number))) is None:
                break
            pages.append(page)
        return pages

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        """False if the sequence was itself the youngest, and had to give way."""
        while len(sequence.pages) < pages_for(length):
            if self.pool.available:
                sequence.pages.append(self.pool.allocate())
                continue
            youngest = self.running.pop()
            self._truncate(youngest, 0)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _truncate(self, sequence: Sequence, length: int) -> None:
        self.pool.release(sequence.pages[pages_for(length) :])
        del sequence.pages[pages_for(length) :]
        sequence.computed = length
        self._on_rewind(sequence.id, length)


def check_length(prompt_len: int, context: int, max_length: int) -> None:
    """There must be room for the prompt and one token of the answer."""
    if prompt_len >= context:
        raise InputError(f"the prompt has {prompt_len} tokens, but the context holds {context}")
    if prompt_len >= max_length:
        pool = f"the KV page pool holds {max_length}; raise --kv-pages"
        raise InputError(f"the prompt has {prompt_len} tokens, but {pool}")
