"""Which drafts a step checks: those that make it give the most tokens a second."""

from collections.abc import Collection, Sequence
from operator import itemgetter

from greenroom.pipeline.decode.job import Job
from greenroom.pipeline.decode.speculation.costs import StepCosts
from greenroom.pipeline.decode.speculation.proposer import MAX_DEPTH, Draft, Price, Proposer

_LEAST_GAIN = 1.04  # the chances and the costs are both estimates
_WORTH_A_WAIT = 0.6
_RESTING_STEPS = 16  # that run ahead, after a wait that brought no draft


class Speculator:
    """List cheap proposers first: each is asked only where it promises more than those before.

    `placeholders` are never drawn, and may embed as NaN, so a draft ends before one.
    """

    def __init__(
        self, proposers: Sequence[Proposer], most_rows: int, placeholders: Collection[int] = ()
    ) -> None:
        self.proposers = proposers
        self._placeholders = placeholders
        self.costs = StepCosts(most_rows)
        self._most_rows = most_rows
        self._resting = 0

    def is_keen(self, jobs: Sequence[Job]) -> bool:
        """Whether to wait for these jobs' tokens, which drafts need, and not to run ahead."""
        if self._resting:
            self._resting -= 1
            return False
        promised = sum(max(each.promise(job) for each in self.proposers) for job in jobs)
        return len(jobs) < self._most_rows and promised > _WORTH_A_WAIT * len(jobs)

    def drafts(self, jobs: Sequence[Job]) -> dict[Job, list[int]]:
        """For a step that has one row for each of these."""
        chosen = self._choose(jobs)
        self._resting = 0 if chosen else _RESTING_STEPS
        return chosen

    def forget(self, job: Job) -> None:
        for proposer in self.proposers:
            proposer.forget(job)

    def _choose(self, jobs: Sequence[Job]) -> dict[Job, list[int]]:
        if not self.costs.is_known or len(jobs) >= self._most_rows:
            return {}
        # In plain Python: after a step the caches are cold, and each call of NumPy costs 10 µs.
        plain, *longer = self.costs.seconds[len(jobs) :].tolist()
        slope = min((each - plain) / rows for rows, each in enumerate(longer[:MAX_DEPTH], 1))
        best = self._best_drafts(jobs, Price(len(jobs), plain, max(0, slope)))
        # Chances fall along a draft, so the likeliest tokens of all are a start of each.
        ranked = [(chance, job) for job, draft in best.items() for chance in draft.chances]
        ranked.sort(key=itemgetter(0), reverse=True)
        tokens, best_rate, taken = float(len(jobs)), _LEAST_GAIN * len(jobs) / plain, 0
        for rows, ((chance, _), seconds) in enumerate(zip(ranked, longer, strict=False), 1):
            if (tokens := tokens + chance) > best_rate * seconds:
                best_rate, taken = tokens / seconds, rows
        chosen: dict[Job, list[int]] = {}
        for _, job in ranked[:taken]:
            own = chosen.setdefault(job, [])
            own.append(best[job].tokens[len(own)])
        return chosen

    def _best_drafts(self, jobs: Sequence[Job], price: Price) -> dict[Job, Draft]:
        best: dict[Job, Draft] = {}
        to_beat = dict.fromkeys(jobs, price.least_chance)
        for proposer in self.proposers:
            if asked := [job for job in jobs if proposer.promise(job) > to_beat[job]]:
                for job, draft in zip(asked, proposer.propose(asked, price), strict=True):
                    draft = draft.before(self._placeholders)
                    if sum(draft.chances) > (sum(best[job].chances) if job in best else 0):
                        best[job], to_beat[job] = draft, draft.chances[0]
        return best
