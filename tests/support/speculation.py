"""Drafts and costs that a test decides."""

from types import SimpleNamespace

import numpy as np

from greenroom.pipeline.decode.speculation.proposer import Draft, Proposer
from greenroom.pipeline.decode.speculation.speculator import Speculator
from support.architectures import VOCABULARY


class Oracle(Proposer):
    """It knows each answer, and is wrong at random places."""

    def __init__(self, answers, random=None, chance=0.99):
        self.answers, self.random, self.chance = answers, random, chance

    def promise(self, job):
        return self.chance if self.random is None else self.random.random()

    def propose(self, jobs, price):
        return list(map(self._draft, jobs))

    def forget(self, job):
        pass

    def _draft(self, job):
        draft, random = Draft(), self.random
        right = [*self.answers[job.sequence.id][len(job.sequence.tokens) :], 1, 2]
        for token in right[: random.integers(12) if random else 15]:
            is_wrong = random and random.random() < 0.2
            draft.append(int(random.integers(VOCABULARY)) if is_wrong else token, self.chance)
        return draft


def speculator_with(proposers, row_cost=0.0):
    """Its steps take 1,000 s and `row_cost` of that for each further row, so no test is timed."""
    speculator = Speculator(proposers, 64)
    seconds = 1000 * (1 + row_cost * (np.arange(65) - 1))
    speculator.costs = SimpleNamespace(is_known=True, seconds=seconds, note=lambda *_: None)
    return speculator


def total(harness, name):
    return sum(getattr(update, name) for updates in harness.sent.values() for update in updates)
