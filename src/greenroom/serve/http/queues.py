"""The requests under way. Each model has a queue of its own, so a flood fills only that one."""

from dataclasses import dataclass, field

from greenroom.pipeline.errors import OverloadedError

MAX_HELD_BYTES = 1 << 30  # in the bodies of all requests under way


@dataclass(eq=False)
class Queue:
    title: str
    most_requests: int
    share: float = 1  # of the bytes that may be held
    places: set["Place"] = field(default_factory=set)

    def check_room(self, body_bytes: int) -> None:
        if len(self.places) >= self.most_requests:
            raise OverloadedError(
                f"{self.title} is full: {len(self.places)} requests are under way"
            )
        held = body_bytes and sum(place.body_bytes for place in self.places)
        if held and held + body_bytes > self.share * MAX_HELD_BYTES:
            raise OverloadedError(f"{self.title} is full: its requests hold {held >> 20} MiB")


class Place:
    """A request's, which moves to its model's queue once its body has told which that is."""

    def __init__(self, queue: Queue) -> None:
        self.body_bytes = 0
        queue.check_room(0)
        queue.places.add(self)
        self._queue = queue

    def move_to(self, queue: Queue) -> None:
        if queue is not self._queue:
            queue.check_room(self.body_bytes)
            self.leave()
            queue.places.add(self)
            self._queue = queue

    def leave(self) -> None:
        self._queue.places.remove(self)
