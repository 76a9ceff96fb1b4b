"""The tensors that reach the decoder beside its token ids."""

from collections.abc import Mapping

import numpy as np

from greenroom.pipeline.backends.seams import ComponentSession
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.package.spec import PipelineSpec, Tensors


def routed_rows(spec: PipelineSpec, known: Tensors, count: int) -> Tensors:
    """The decoder's per-token inputs for `count` tokens, by port."""
    decoder = spec.decoder
    rows = {p: spec.resolve(decoder.endpoint(p), known) for p in spec.per_token_inputs(decoder)}
    for port, array in rows.items():
        if array.shape[:2] != (1, count):
            shape = list(array.shape)
            raise InputError(f"{decoder.endpoint(port)} is {shape}, but there are {count} tokens")
    return rows


class SequenceInputs:
    """Held until the request ends, so that any part of the sequence can be computed again."""

    def __init__(self, spec: PipelineSpec, known: Tensors, prompt_len: int) -> None:
        self.held = {endpoint: spec.resolve(endpoint, known) for endpoint in spec.held_inputs}
        decoder = spec.decoder
        self._fixed = {
            p: self.held[e] for p in decoder.inputs if (e := decoder.endpoint(p)) in self.held
        }
        self._prompt = routed_rows(spec, known, prompt_len)
        self._prompt_len = prompt_len
        self.generated: list[Tensors] = []  # stays empty if the decoder embeds tokens itself

    def extras(self, start: int, end: int) -> Tensors:
        if end <= self._prompt_len:
            return self._fixed | {port: rows[:, start:end] for port, rows in self._prompt.items()}
        steps = self.generated[start - self._prompt_len : end - self._prompt_len]
        if len(steps) <= 1:
            return self._fixed | (steps[0] if steps else {})
        return self._fixed | {p: np.concatenate([s[p] for s in steps], axis=1) for p in steps[0]}


class LocalSource:
    """The decoder's own copy of the every-step components."""

    def __init__(self, spec: PipelineSpec, sessions: Mapping[str, ComponentSession]) -> None:
        self._spec = spec
        self._sessions = sessions

    def __call__(self, token: int, held: Tensors) -> Tensors:
        known = dict(held)
        for component in self._spec.step_components:
            outputs = self._sessions[component.name].run(
                self._spec.feeds(component, [token], known)
            )
            known |= {component.endpoint(port): array for port, array in outputs.items()}
        return routed_rows(self._spec, known, 1)
