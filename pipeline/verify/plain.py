"""A model on plain ONNX Runtime: the CPU provider, and none of our caches or pages."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.backends.ort.session import OrtSession
from greenroom.pipeline.package.spec import PipelineSpec, Tensors


class PlainDecoder:
    """One sequence, whose every `present` goes back in as the next `past`."""

    def __init__(self, spec: PipelineSpec, session: OrtSession) -> None:
        self._spec = spec
        self._session = session
        self._length = 0
        io, ports = spec.io, spec.decoder.inputs
        self._carried: Tensors = {}
        for name in (*io.kv, *io.first_call):
            _, heads, _, size = ports[name].shape or ()
            self._carried[name] = np.zeros(
                (1, heads or 0, 0, size or io.head_size or 0), ports[name].dtype
            )
        for name in io.state:
            self._carried[name] = np.zeros(
                [n or 1 for n in ports[name].shape or ()], ports[name].dtype
            )

    def step(self, tokens: Sequence[int], extras: Tensors) -> Array:
        """The last token's logits."""
        io, decoder, start = self._spec.io, self._spec.decoder, self._length
        self._length += len(tokens)
        values: dict[str | None, Any] = {
            decoder.token_input: [tokens],
            io.mask: np.ones((1, self._length)),
            io.positions: np.arange(start, self._length),
            io.last_keys: np.arange(start, self._length),
            io.cache_flag: start > 0,
            io.logits_to_keep: 1,
        }
        feeds = {}
        for name in filter(None, values):
            port, array = decoder.inputs[name], np.asarray(values[name])
            shape = [n or 1 for n in port.shape or ()]
            shape[-1:] = array.shape[-1:] or shape[-1:]
            feeds[name] = np.broadcast_to(array, shape).astype(port.dtype)
        outputs = self._session.run(feeds | self._carried | extras)
        kept = {**io.kv, **io.state, **(io.first_call if start == 0 else {})}
        self._carried |= {name: outputs[output] for name, output in kept.items()}
        logits: Array = outputs[io.logits].reshape(-1, self._spec.vocab_size)[-1]
        return logits.astype(np.float32)
