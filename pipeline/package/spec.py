"""What a model is made of, whatever layout it came in. An endpoint is `component.port`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np

from greenroom.kernels.plan import Array
from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.package.graph import Port

Tensors = dict[str, Array]


def owner(endpoint: str) -> str:
    return endpoint.partition(".")[0]


@dataclass(frozen=True)
class Component:
    name: str
    path: Path
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    every_step: bool = False
    modality: str | None = None  # it runs only for requests that have this
    token_input: str | None = None
    optional: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # port: zeros' shape

    def endpoint(self, port: str) -> str:
        return f"{self.name}.{port}"


@dataclass(frozen=True)
class DecoderIO:
    """The decoder's ports that the loop fills or reads itself."""

    logits: str
    mask: str | None = None
    positions: str | None = None
    kv: Mapping[str, str] = field(default_factory=dict)  # past: present
    head_size: int | None = None  # for KV ports that leave it symbolic
    # input: output. Recurrent and convolution state starts as zeros, and each call replaces it.
    state: Mapping[str, str] = field(default_factory=dict)
    # A merged graph takes a bool that is false on its first call, and gives cross-KV on that call.
    cache_flag: str | None = None
    first_call: Mapping[str, str] = field(default_factory=dict)  # input: output
    logits_to_keep: str | None = None
    # The endpoint of each picture's (time, height, width) in patches, which multi-axis positions
    # follow. The axes themselves are told by the positions port: [axes, batch, tokens].
    grids: str | None = None
    # A window to put on a graph that has none of its own.
    window: int | None = None
    sinks: int = 0

    @property
    def inputs(self) -> set[str]:
        named = (self.mask, self.positions, self.cache_flag, self.logits_to_keep)
        return {*filter(None, named), *self.kv, *self.state, *self.first_call}

    @property
    def outputs(self) -> set[str]:
        return {self.logits, *self.kv.values(), *self.state.values(), *self.first_call.values()}


@dataclass(frozen=True)
class PipelineSpec:
    folder: Path
    components: Mapping[str, Component]
    edges: Mapping[str, str]  # destination: source
    decoder_name: str
    io: DecoderIO
    context: int
    files: Sequence[Path] = ()  # graphs and weights
    tokenizer: Path | None = None
    eos_tokens: tuple[int, ...] = ()
    placeholders: Mapping[str, int] = field(default_factory=dict)  # modality: token id
    generation: Mapping[str, Any] = field(default_factory=dict)  # the model's sampling defaults

    def __post_init__(self) -> None:
        for destination, source in self.edges.items():
            self._check_ends(source, destination)
        order = self.order  # a cycle also runs against the phases, but it is the better diagnosis
        for destination, source in self.edges.items():
            self._check_direction(source, destination)
        self._check_decoder()
        for component in order:
            named = {component.token_input, *component.optional} - {None}
            _require_ports(component, named, component.inputs, "input")
            for port, shape in component.optional.items():
                if not (declared := component.inputs[port]).admits(shape):
                    endpoint = component.endpoint(port)
                    raise ModelError(f"{endpoint} is {declared}, but absent it is {list(shape)}")

    @property
    def decoder(self) -> Component:
        return self.components[self.decoder_name]

    @cached_property
    def vocab_size(self) -> int:
        return (self.decoder.outputs[self.io.logits].shape or (0,))[-1] or 0

    @cached_property
    def order(self) -> list[Component]:
        """Every component after those that feed it."""
        sorter = TopologicalSorter({name: self.feeders(name) for name in self.components})
        try:
            return [self.components[name] for name in sorter.static_order()]
        except CycleError as error:
            raise ModelError(f"the dataflow has a cycle: {' -> '.join(error.args[1])}") from None

    @cached_property
    def step_components(self) -> list[Component]:
        """Those between the token ids and the decoder."""
        return [c for c in self.order if c.every_step and c is not self.decoder]

    def feeders(self, name: str) -> list[str]:
        sources = (source for end, source in self.edges.items() if owner(end) == name)
        return list(dict.fromkeys(map(owner, sources)))

    def data_inputs(self, component: Component) -> list[str]:
        """Its inputs that come from other components or from the request."""
        filled = {component.token_input}
        if component is self.decoder:
            filled |= self.io.inputs
        return [port for port in component.inputs if port not in filled]

    def per_token_inputs(self, component: Component) -> list[str]:
        """Its inputs of [batch, tokens, ...] that an every-step component computes."""
        sources = {port: self.edges.get(component.endpoint(port)) for port in component.inputs}
        return [p for p, source in sources.items() if source and self._runs_every_step(source)]

    def absent_value(self, component: Component, port: str) -> Array | None:
        """What an input gets when its modality is absent, if it can do without."""
        shape = component.optional.get(port)
        source = self.edges.get(component.endpoint(port))
        if shape is None and source and self.components[owner(source)].modality:
            shape = tuple(size or 0 for size in component.inputs[port].shape or (0,))
        return None if shape is None else np.zeros(shape, component.inputs[port].dtype)

    @cached_property
    def held_inputs(self) -> list[str]:
        """The endpoints that keep the prompt's tensor for every generated token.

        An input that can be absent, such as a list of image features, is absent instead.
        """

        def is_held(component: Component, port: str) -> bool:
            absent = self.absent_value(component, port)
            can_be_absent = port in component.optional or (absent is not None and not absent.size)
            return not can_be_absent and port not in self.per_token_inputs(component)

        components = (*self.step_components, self.decoder)
        return [c.endpoint(p) for c in components for p in self.data_inputs(c) if is_held(c, p)]

    def resolve(self, endpoint: str, known: Tensors) -> Array:
        """An input's value: as supplied, or from its edge, or absent."""
        for name in (endpoint, self.edges.get(endpoint)):
            if name in known:
                return known[name]
        name, _, port = endpoint.partition(".")
        absent = self.absent_value(self.components[name], port)
        if absent is None:
            raise InputError(f"nothing feeds {endpoint}: supply it in `tensors`")
        return absent

    def feeds(self, component: Component, tokens: Sequence[int], known: Tensors) -> Tensors:
        """A stateless component's inputs, by port."""
        feeds = {p: self.resolve(component.endpoint(p), known) for p in self.data_inputs(component)}
        if port := component.token_input:
            feeds[port] = np.array([tokens], component.inputs[port].dtype)
        return feeds

    def port(self, endpoint: str, *, output: bool = False) -> Port | None:
        name, _, port = endpoint.partition(".")
        component = self.components.get(name)
        return (component.outputs if output else component.inputs).get(port) if component else None

    def _runs_every_step(self, endpoint: str) -> bool:
        return self.components[owner(endpoint)].every_step

    def _check_ends(self, source: str, destination: str) -> None:
        edge = f"the edge {source} -> {destination}"
        start, end = self.port(source, output=True), self.port(destination)
        if start is None:
            raise ModelError(f"{edge} starts at an output that does not exist")
        if end is None:
            raise ModelError(f"{edge} ends at an input that does not exist")
        if start.dtype != end.dtype or not end.admits(start.shape):
            raise ModelError(f"{edge} joins {start} to {end}")

    def _check_direction(self, source: str, destination: str) -> None:
        edge = f"the edge {source} -> {destination}"
        if owner(source) == self.decoder_name:
            raise ModelError(f"{edge} leaves the decoder, which is not supported")
        if self._runs_every_step(source) and not self._runs_every_step(destination):
            raise ModelError(f"{edge} feeds a prompt-only component from an every-step one")

    def _check_decoder(self) -> None:
        decoder, io = self.decoder, self.io
        _require_ports(decoder, io.inputs, decoder.inputs, "input")
        _require_ports(decoder, io.outputs, decoder.outputs, "output")
        if not self.vocab_size:
            raise ModelError(f"{decoder.endpoint(io.logits)} has no fixed vocabulary size")
        if not (decoder.token_input or self.per_token_inputs(decoder)):
            raise ModelError(f"neither token ids nor embeddings reach {decoder.name}")
        for name in filter(None, (decoder.token_input, io.positions)):
            if (port := decoder.inputs.get(name)) and port.dtype.kind != "i":
                raise ModelError(f"{decoder.endpoint(name)} is {port}, not integers")
        for past, present in io.kv.items():
            port = decoder.inputs[past]
            shape = port.shape or ()
            if len(shape) != 4 or not shape[1] or not (shape[3] or io.head_size):
                raise ModelError(f"{past} is {port}, not [batch, heads, tokens, head size]")
            if decoder.outputs[present].dtype != port.dtype:
                raise ModelError(f"{past} and {present} have different types")
        for token in (*self.eos_tokens, *self.placeholders.values()):
            if not 0 <= token < self.vocab_size:
                raise ModelError(f"token {token} is outside the vocabulary of {self.vocab_size}")


def _require_ports(
    component: Component, names: set[Any], ports: Mapping[str, Port], kind: str
) -> None:
    if missing := sorted(names - ports.keys()):
        raise ModelError(f"{component.path.name} has no {kind} named {missing[0]!r}")
