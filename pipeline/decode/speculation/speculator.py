"""Which drafts a step checks: those that make it give the most tokens a second."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from greenroom.pipeline.decode.job import Job
from greenroom.pipeline.decode.speculation.costs import StepCosts
from greenroom.pipeline.decode.speculation.proposer import MAX_DEPTH, Draft, Price, Proposer

_LEAST_GAIN = 1.04  # the chances and the costs are both estimates
_WORTH_A_WAIT = 0.6


class Speculator:
    """List cheap proposers first: each is asked only where it promises more than those before."""

    def __init__(self, proposers: Sequence[Proposer], most_rows: int) -> None:
        self.proposers = proposers
        self.costs = StepCosts(most_rows)
        self._most_rows = most_rows

    def is_keen(self, jobs: Sequence[Job]) -> bool:
        """Whether to wait for these jobs' tokens, which drafts need, and not to run ahead."""
        promised = sum(max(each.promise(job) for each in self.proposers) for job in jobs)
        return len(jobs) < self._most_rows and promised > _WORTH_A_WAIT * len(jobs)

    def drafts(self, jobs: Sequence[Job]) -> dict[Job, list[int]]:
        """For a step that has one row for each of these."""
        if not self.costs.is_known or len(jobs) >= self._most_rows:
            return {}
        seconds = self.costs.seconds[len(jobs) :]
        slopes = (seconds[1:] - seconds[0]) / np.arange(1, len(seconds))
        price = Price(len(jobs), float(seconds[0]), max(0, float(slopes[:MAX_DEPTH].min())))
        best = self._best_drafts(jobs, price)
        # Chances fall along a draft, so the likeliest tokens of all are a start of each.
        ranked = [(chance, job) for job, draft in best.items() for chance in draft.chances]
        ranked = sorted(ranked, key=lambda entry: -entry[0])[: len(seconds) - 1]
        if not ranked:
            return {}
        tokens = np.cumsum([len(jobs), *(chance for chance, _ in ranked)])
        rates = tokens / seconds[: len(tokens)]
        rates[0] *= _LEAST_GAIN
        depths = Counter(job for _, job in ranked[: rates.argmax()])
        return {job: best[job].tokens[:depth] for job, depth in depths.items()}

    def forget(self, job: Job) -> None:
        for proposer in self.proposers:
            proposer.forget(job)

    def _best_drafts(self, jobs: Sequence[Job], price: Price) -> dict[Job, Draft]:
        best, to_beat = {job: Draft() for job in jobs}, dict.fromkeys(jobs, price.least_chance)
        for proposer in self.proposers:
            asked = [job for job in jobs if proposer.promise(job) > to_beat[job]]
            for job, draft in zip(
                asked, proposer.propose(asked, price) if asked else (), strict=True
            ):
                if sum(draft.chances) > sum(best[job].chances):
                    best[job], to_beat[job] = draft, draft.chances[0]
        return best
