"""A checkpoint's tensors, as numbers or as the codes that it keeps for them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.convert.quantized.coded import Coded
from greenroom.pipeline.convert.quantized.schemes import Scheme, is_turned_stack, packed_layer
from greenroom.pipeline.convert.shards import FLOATS, Shards
from greenroom.pipeline.convert.weight_file import pieces_of
from greenroom.pipeline.errors import ModelError


class Checkpoint:
    def __init__(self, folder: Path, scheme: Scheme | None = None) -> None:
        self.shards = Shards(folder)
        self._scheme = scheme
        self._aliases: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.shards or bool(packed_layer(self.shards, name))

    def has_module(self, name: str) -> bool:
        return any(name in tensor.split(".") for tensor in self.shards)

    def find(self, prefixes: Sequence[str], *, having: str = "") -> str:
        """Where this checkpoint keeps a module that has had several names; else the first."""
        has = (p for p in prefixes if any(name.startswith(f"{p}.{having}") for name in self.shards))
        return next(has, prefixes[0])

    def layers(self, prefix: str, count: int) -> Iterator[str]:
        """The layers' names. Leaving some out would give a model that runs, and is wrong."""
        if any(name.startswith(f"{prefix}.{count}.") for name in self.shards):
            raise ModelError(f"{prefix} has more layers than the config's {count}")
        return (f"{prefix}.{number}" for number in range(count))

    def tie(self, table: str, shape: tuple[int, ...], *, head: str) -> bool:
        """Whether two tensors that the config ties are one. Either stands in for the other."""
        if head not in self:
            return True
        if table not in self:
            self._aliases[table] = head
            return True
        if self.coded(head, shape):
            return False
        return self._are_equal(*(self.tensor(name, shape) for name in (table, head)))

    def tensor(self, name: str, shape: tuple[int, ...], entry: int | None = None) -> Array:
        """All of it, or one entry of its first axis. It is mapped, or dequantised to float32."""
        if coded := self.coded(name, shape, entry):
            return coded.numbers()
        name = self._aliases.get(name, name)
        if entry is not None and is_turned_stack(self.shards, name, shape):
            array = self.shards.array(name, None, FLOATS).swapaxes(1, 2)
        else:
            array = self.shards.array(name, shape, FLOATS)
        return array if entry is None else array[entry]

    def coded(self, name: str, shape: tuple[int, ...], entry: int | None = None) -> Coded | None:
        """A matrix, or one entry of a stack of them. None if it is not quantised."""
        name = self._aliases.get(name, name)
        coded = self._scheme.read(self.shards, name, shape, entry) if self._scheme else None
        if not coded and packed_layer(self.shards, name):
            raise ModelError(f"{name} is quantised, and no quantization_config says how")
        return coded

    def _are_equal(self, first: Array, second: Array) -> bool:
        done = 0
        for piece in pieces_of(first):
            other, done = second[done : done + len(piece)], done + len(piece)
            has_same_bytes = piece.dtype == other.dtype and piece.tobytes() == other.tobytes()
            if not (has_same_bytes or np.array_equal(piece, other)):
                return False
            self.shards.release()
        return True
