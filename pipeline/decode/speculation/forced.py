"""Drafts from a grammar: the text that it leaves no choice about, such as a JSON object's keys."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from greenroom.pipeline.decode.job import Job
from greenroom.pipeline.decode.speculation.proposer import MAX_DEPTH, Draft, Odds, Price, Proposer
from greenroom.pipeline.errors import InputError

_PRIOR = 0.85  # the text is certain, but the model may cut it into other tokens


class Forced(Proposer):
    def __init__(self) -> None:
        self._odds: dict[Job, Odds] = defaultdict(Odds)
        self._guesses: dict[Job, tuple[int, int]] = {}  # the latest: its position and its token

    def promise(self, job: Job) -> float:
        if not (constraint := job.sampler.constraint):
            return 0
        tokens = job.sequence.tokens
        position, token = self._guesses.pop(job, (len(tokens), 0))
        if position < len(tokens):
            self._odds[job].note(None, tokens[position] == token)
        if (forced := constraint.forced()) is None:
            return 0
        self._guesses[job] = len(tokens), forced
        return self._odds[job].of(None, _PRIOR)

    def propose(self, jobs: Sequence[Job], price: Price) -> list[Draft]:
        return list(map(self._draft, jobs))

    def forget(self, job: Job) -> None:
        self._odds.pop(job, None)
        self._guesses.pop(job, None)

    def _draft(self, job: Job) -> Draft:
        assert job.sampler.constraint
        draft, ahead = Draft(), job.sampler.constraint.fork()
        with suppress(InputError):  # the answer may never come this way
            while len(draft.tokens) < MAX_DEPTH and (token := ahead.forced()) is not None:
                draft.append(token, self._odds[job].of(None, _PRIOR))
                ahead.accept(token)
        return draft
