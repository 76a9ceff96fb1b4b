"""The tensors that reach the decoder beside its token ids."""

from collections.abc import Iterable, Mapping

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.backends.seams import ComponentSession
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.package.spans import last_keys
from greenroom.pipeline.package.spec import Component, PipelineSpec, Tensors, owner
from greenroom.pipeline.prompt.builder import Prompt


def routed_outputs(spec: PipelineSpec, component: Component, outputs: Tensors) -> Tensors:
    """Those of a component's outputs that an edge takes, by endpoint."""
    named = {component.endpoint(port): array for port, array in outputs.items()}
    return {name: named[name] for name in named.keys() & spec.edges.values()}


def join_parts(spec: PipelineSpec, parts: Iterable[Tensors]) -> Tensors:
    """An encoder's outputs for several tiles or clips join along their first symbolic axis."""
    found: dict[str, list[Array]] = {}
    for name, array in (item for part in parts for item in part.items()):
        found.setdefault(name, []).append(array)

    def join(name: str, arrays: list[Array]) -> Array:
        port = spec.port(name, output=True)
        shape = port.shape or () if port else ()
        try:
            return np.concatenate(arrays, axis=shape.index(None) if None in shape else 0)
        except ValueError:
            raise InputError(f"{name} differs in shape between this request's media") from None

    return {name: join(name, a) if len(a) > 1 else a[0] for name, a in found.items()}


def routed_rows(spec: PipelineSpec, known: Tensors, count: int) -> Tensors:
    """The decoder's per-token inputs for `count` tokens, by port."""
    decoder = spec.decoder
    rows = {p: spec.resolve(decoder.endpoint(p), known) for p in spec.per_token_inputs(decoder)}
    for port, array in rows.items():
        if array.shape[:2] != (1, count):
            shape = list(array.shape)
            raise InputError(f"{decoder.endpoint(port)} is {shape}, but there are {count} tokens")
    return rows


def components_to_run(spec: PipelineSpec, prompt: Prompt) -> list[Component]:
    """Those between a prompt's encoded media and the decoder, less any whose modality is absent."""
    encoded = {media.encoder.name for media in prompt.media}
    present = {spec.components[name].modality for name in {*encoded, *map(owner, prompt.tensors)}}
    skipped = {*encoded, spec.decoder_name}
    return [c for c in spec.order if c.name not in skipped and c.modality in (None, *present)]


class SequenceInputs:
    """Held until the request ends, so that any part of the sequence can be computed again.

    `positions` is the prompt's, as [axes, tokens], where they are not simply counted.
    """

    def __init__(
        self, spec: PipelineSpec, known: Tensors, prompt: list[int], positions: Array | None = None
    ) -> None:
        decoder = spec.decoder
        self.held = {endpoint: spec.resolve(endpoint, known) for endpoint in spec.held_inputs}
        self.generated: list[Tensors] = []  # stays empty if the decoder embeds tokens itself
        self.fixed = {
            p: self.held[e] for p in decoder.inputs if (e := decoder.endpoint(p)) in self.held
        }
        self.spans = spec.io.spans_in(prompt)
        self._prompt = routed_rows(spec, known, len(prompt))
        self._prompt_len = len(prompt)
        self._positions = positions
        self._io = spec.io

    def extras(self, start: int, end: int, known: int = 0) -> Tensors:
        """`known` counts the sequence's tokens, where they go on past both `end` and the prompt."""
        length = self._prompt_len
        parts = self.generated[max(0, start - length) : max(0, end - length)]
        if start < length:
            parts.insert(0, {port: rows[:, start:end] for port, rows in self._prompt.items()})
        extras = self.fixed | (parts[0] if parts else {})
        if len(parts) > 1:
            extras |= {p: np.concatenate([part[p] for part in parts], axis=1) for p in parts[0]}
        if self._positions is not None and self._io.positions:
            extras[self._io.positions] = _continued(self._positions, start, end)[:, None]
        if start < length and self._io.last_keys:
            extras[self._io.last_keys] = last_keys(self.spans, start, end)[None]
        if switch := self._io.switch:
            extras[switch.port] = np.full((1, end - start), max(end, length, known) > switch.after)
        return extras


def _continued(positions: Array, start: int, end: int) -> Array:
    """After the prompt, every axis counts on from the largest position on any of them."""
    axes, length = positions.shape
    after = np.arange(max(start, length), end) - length + positions.max() + 1
    return np.hstack([positions[:, start:end], np.tile(after, (axes, 1))])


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
            known |= routed_outputs(self._spec, component, outputs)
        return routed_rows(self._spec, known, 1)
