"""A decoder graph's inputs for one chunk, all but what earlier calls left."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from greenroom.kernels.arrays import Array
from greenroom.pipeline.backends.seams import Chunk, Logits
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

        self._at_start: Tensors = {}
        for name in io.state:
            port = ports[name]
            self._at_start[name] = np.zeros([size or 1 for size in port.shape or ()], port.dtype)
        for name in io.first_call:
            _, heads, _, size = ports[name].shape or ()
            shape = (1, heads or 0, 0, size or io.head_size or 0)
            self._at_start[name] = np.zeros(shape, ports[name].dtype)

    def for_chunk(self, chunk: Chunk, total: int) -> Tensors:
        """`total` counts the KV rows that the graph is given, and the chunk's own."""
        io, start, count = self._io, chunk.past_len, len(chunk.input_tokens)
        generated: list[tuple[str | None, ArrayLike]] = [
            (self._tokens, chunk.input_tokens),
            (self._positions, np.arange(start, start + count)),
            (io.mask, np.ones(total)),
            (io.cache_flag, start > 0),
            (io.logits_to_keep, count if chunk.logits is Logits.ALL else 1),
        ]
        feeds = {name: _fitted(value, self._ports[name]) for name, value in generated if name}
        extras = {n: a.astype(self._ports[n].dtype, copy=False) for n, a in chunk.extras.items()}
        return feeds | extras | ({} if start else self._at_start)

    def single_token(self, chunk: Chunk, index: int) -> Chunk:
        one = slice(index, index + 1)
        extras = chunk.extras | {port: chunk.extras[port][:, one] for port in self._routed}
        if self._positions in extras:
            extras[self._positions] = extras[self._positions][..., one]
        tokens = chunk.input_tokens[one]
        return replace(chunk, input_tokens=tokens, past_len=chunk.past_len + index, extras=extras)


def _fitted(value: ArrayLike, port: Port) -> Array:
    """A number or a row, repeated over the port's leading axes, such as those of positions."""
    array = np.asarray(value, port.dtype)
    shape = (1,) * 2 * array.ndim if port.shape is None else port.shape
    leading = [size or 1 for size in shape[: len(shape) - array.ndim]]
    return np.broadcast_to(array, (*leading, *array.shape))
