"""A decoder graph's inputs for one chunk, all but what earlier calls left."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from greenroom.kernels.arrays import Array
from greenroom.pipeline.backends.seams import Chunk
from greenroom.pipeline.package.graph import Port
from greenroom.pipeline.package.spec import PipelineSpec, Tensors


class Feeds:
    def __init__(
        self, spec: PipelineSpec, ports: Mapping[str, Port], positions: str | None
    ) -> None:
        self._io = io = spec.io
        self._ports = ports
        self._tokens = spec.decoder.token_input
        self._positions = positions
        self._routed = spec.per_token_inputs(spec.decoder)
        per_token = [ports[name].shape or () for name in (self._tokens, *self._routed) if name]
        self.takes_one_token = any(shape[1:2] == (1,) for shape in per_token)

        self.at_start: Tensors = {}
        for name in io.state:
            port = ports[name]
            self.at_start[name] = np.zeros([size or 1 for size in port.shape or ()], port.dtype)
        for name in io.first_call:
            _, heads, _, size = ports[name].shape or ()
            shape = (1, heads or 0, 0, size or io.head_size or 0)
            self.at_start[name] = np.zeros(shape, ports[name].dtype)

    def for_chunk(self, chunk: Chunk, total: int) -> Tensors:
        """`total` counts the KV rows that the graph is given, and the chunk's own."""
        io, start, end = self._io, chunk.start, chunk.end
        generated: list[tuple[str | None, ArrayLike]] = [
            (self._tokens, chunk.tokens[start:end]),
            (self._positions, np.arange(start, end)),
            (io.last_keys, np.arange(start, end)),
            (io.is_long, np.zeros(end - start)),
            (io.mask, np.ones(total)),
            (io.cache_flag, start > 0),
            (io.logits_to_keep, len(chunk.wants) or 1),
        ]
        feeds = {name: _fitted(value, self._ports[name]) for name, value in generated if name}
        extras = {n: a.astype(self._ports[n].dtype, copy=False) for n, a in chunk.extras.items()}
        return feeds | extras | ({} if start else self.at_start)

    def part(self, chunk: Chunk, start: int, end: int) -> Chunk:
        own = slice(start - chunk.start, end - chunk.start)
        extras = chunk.extras | {port: chunk.extras[port][:, own] for port in self._routed}
        for port in (self._positions, self._io.last_keys, self._io.is_long):
            if port in extras:
                extras[port] = extras[port][..., own]
        first_wanted = chunk.end - len(chunk.wants)
        wants = chunk.wants[max(0, start - first_wanted) : max(0, end - first_wanted)]
        return replace(chunk, start=start, end=end, extras=extras, wants=wants)


def _fitted(value: ArrayLike, port: Port) -> Array:
    """A number or a row, repeated over the port's leading axes, such as those of positions."""
    array = np.asarray(value, port.dtype)
    shape = (1,) * 2 * array.ndim if port.shape is None else port.shape
    leading = [size or 1 for size in shape[: len(shape) - array.ndim]]
    return np.broadcast_to(array, (*leading, *array.shape))
