"""A component's replicas: which are fit for work, and waiting for one that is."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress

from greenroom.actors import wire
from greenroom.actors.driver.member import Member
from greenroom.actors.driver.replica import Parcel, Replica
from greenroom.actors.driver.routing import choose
from greenroom.pipeline.errors import GreenroomError, ReplicaLostError, UnavailableError, one_line

logger = logging.getLogger(__name__)

CHECK_SECONDS = 1.0
PATIENCE_SECONDS = 300  # with no replica at all; time enough to load a large model
_STRAGGLER_SECONDS = 10  # at the start, for the other replicas once one is ready
_REOPEN_SECONDS = 10


class Pool:
    """`replicas` is read afresh at each check, so it may be a view of a set that changes."""

    description: wire.Message  # of the replica that opened last
    _fingerprint: str

    def __init__(self, name: str, replicas: Iterable[Replica], stuck_seconds: float) -> None:
        self.name = name
        self.losses = 0
        self._replicas = replicas
        self._stuck_seconds = stuck_seconds
        self._members: list[Member] = []  # the least recently chosen first
        self._keepers: dict[Replica, asyncio.Task[None]] = {}
        self._follower: asyncio.Task[None] | None = None
        self._problems: dict[Replica, GreenroomError] = {}  # of those that cannot open
        self._changed = asyncio.Event()
        self._last_member_at = 0.0

    @property
    def members(self) -> list[Member]:
        return [member for member in self._members if not member.loss]

    async def open(self, fingerprint: str) -> None:
        """Only replicas of this fingerprint will be used."""
        self._fingerprint = fingerprint
        self._follower = asyncio.create_task(self._follow())

        def has_failed() -> bool:
            if isinstance(self._replicas, Sequence):
                return bool(self._problems)
            # A set that changes may be in the middle of an update, with the right ones to come.
            lasting = {replica for replica, error in self._problems.items() if not error.retryable}
            return bool(lasting) and lasting >= self._keepers.keys()

        await self._until(lambda: self._members or has_failed())
        with suppress(TimeoutError):
            async with asyncio.timeout(_STRAGGLER_SECONDS):
                await self._until(lambda: len(self._members) == len(self._keepers) or has_failed())
        if has_failed():
            raise next(iter(self._problems.values()))

    async def close(self) -> None:
        tasks = [*self._keepers.values(), *filter(None, [self._follower])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(replica.release() for replica in self._replicas))

    async def run(self, message: wire.Message, parcels: Sequence[Parcel], *, wary: bool) -> Parcel:
        async with self.lease(wary=wary) as member:
            return await member.run(message, parcels)

    @asynccontextmanager
    async def lease(
        self, keys: Sequence[bytes] = (), load: int = 1, *, wary: bool
    ) -> AsyncIterator[Member]:
        """`wary` makes sure that it is alive: what killed one replica may have killed several."""
        while True:
            await self._until_there_is_one()
            member = choose(self.members, keys)
            self._members.remove(member)
            self._members.append(member)
            member.prefixes.add(keys)
            member.load += load
            try:
                if wary:
                    with suppress(ReplicaLostError):
                        await member.check()
                if not member.loss:
                    yield member
                    return
            finally:
                member.load -= load

    async def _until_there_is_one(self) -> None:
        def is_hopeless() -> bool:
            return bool(self._keepers) and self._problems.keys() >= self._keepers.keys()

        if self.members:
            return
        last_seen = time.monotonic() if self._members else self._last_member_at
        with suppress(TimeoutError):
            async with asyncio.timeout(last_seen + PATIENCE_SECONDS - time.monotonic()):
                await self._until(lambda: self.members or is_hopeless())
        if not self.members:
            cause = next(iter(self._problems.values()), f"none came back in {PATIENCE_SECONDS} s")
            raise UnavailableError(f"there is no {self.name} to use: {cause}")

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def _follow(self) -> None:
        """A replica that leaves the set gets no more work, but may finish what it has."""
        while True:
            current = list(self._replicas)
            for replica in self._keepers.keys() - set(current):
                self._keepers.pop(replica).cancel()
                self._problems.pop(replica, None)
            for replica in current:
                if replica not in self._keepers:
                    self._keepers[replica] = asyncio.create_task(self._keep(replica))
            await asyncio.sleep(CHECK_SECONDS)

    async def _keep(self, replica: Replica) -> None:
        """Through all of its lives."""
        while True:
            try:
                member = Member(replica, await self._open(replica))
                await self._check(member, replica)
            except ReplicaLostError:
                await asyncio.sleep(CHECK_SECONDS)
            except Exception as error:
                self._note_problem(replica, error)
                await asyncio.sleep(_REOPEN_SECONDS)
            else:
                await self._employ(member, replica)

    async def _open(self, replica: Replica) -> wire.Message:
        description = await replica.open()
        if description["fingerprint"] != self._fingerprint:
            raise UnavailableError(f"{replica.name} has other weights or another precision")
        return description

    def _note_problem(self, replica: Replica, error: Exception) -> None:
        if not isinstance(error, GreenroomError):
            error, cause = GreenroomError(f"{replica.name} failed: {one_line(error)}"), error
            error.__cause__ = cause
        if self._last_member_at and replica not in self._problems:  # else `open` raises it
            logger.warning("%s cannot be used: %s", replica.name, error)
        self._problems[replica] = error
        self._changed.set()

    async def _employ(self, member: Member, replica: Replica) -> None:
        self._problems.pop(replica, None)
        member.on_loss = self._count_loss  # its set may drop it before its calls have failed
        self._members.append(member)
        self.description = member.description
        self._last_member_at = time.monotonic()
        self._changed.set()
        try:
            while True:
                await asyncio.sleep(CHECK_SECONDS)
                await self._check(member, replica)
        except GreenroomError as error:
            member.lose(str(error))
            logger.warning("%s", member.loss)
        finally:
            self._members.remove(member)
            self._last_member_at = time.monotonic()

    def _count_loss(self) -> None:
        self.losses += 1

    async def _check(self, member: Member, replica: Replica) -> None:
        """It counts beats, not seconds: a pause of this process is not the replica's fault."""
        answer = asyncio.create_task(member.check())
        try:
            for _ in range(max(1, round(self._stuck_seconds / CHECK_SECONDS))):
                if (await asyncio.wait([answer], timeout=CHECK_SECONDS))[0]:
                    break
            else:
                member.lose(f"{member.name} has been stuck for {self._stuck_seconds:g} s")
                replica.replace()
            await answer
        finally:
            answer.cancel()
