"""Which sequence holds each slot: the place of its recurrent state and its cross KV."""


class Slots:
    def __init__(self, count: int) -> None:
        self._free = list(reversed(range(count)))  # a stack, so that touched memory is reused first
        self._held: dict[int, int] = {}

    def __contains__(self, sequence: int) -> bool:
        return sequence in self._held

    def __getitem__(self, sequence: int) -> int:
        return self._held[sequence]

    def take(self, sequence: int) -> int:
        self.release(sequence)
        if not self._free:
            raise ValueError(f"all {len(self._held)} state slots are taken")
        self._held[sequence] = self._free.pop()
        return self._held[sequence]

    def release(self, sequence: int) -> None:
        if sequence in self._held:
            self._free.append(self._held.pop(sequence))
