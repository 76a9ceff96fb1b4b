"""What a model is made of, whatever layout it came in. An endpoint is `component.port`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.package.adapter import UNNAMED, Adapter
from greenroom.pipeline.package.alignment import Alignment
from greenroom.pipeline.package.graph import Port
from greenroom.pipeline.package.spans import Bidirectional

Tensors = dict[str, Array]

MAX_CONTEXT = 2**24
_MAX_DECLARED_HEAD_SIZE = 2**14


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
    # port: modality, for features of which each row takes the place of one placeholder token
    fills: Mapping[str, str] = field(default_factory=dict)

    def endpoint(self, port: str) -> str:
        return f"{self.name}.{port}"


@dataclass(frozen=True)
class LengthSwitch:
    """All of a sequence is computed in another way once it is long, as with LongRoPE."""

    port: str  # the decoder's input that tells so, for each token
    after: int  # the most tokens in a sequence that is not long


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
    bidirectional: Bidirectional | None = None
    switch: LengthSwitch | None = None
    # The final rows, from which the logits come. A head for multi-token prediction takes such too.
    hidden: str | None = None
    hidden_input: str | None = None
    alignment: Alignment | str = "its decoder has no cross-attention, or no KV"  # or why not

    @property
    def queries(self) -> list[str]:
        """The tensors inside its graph that an alignment needs."""
        return self.alignment.queries if isinstance(self.alignment, Alignment) else []

    @property
    def is_long(self) -> str | None:
        return self.switch.port if self.switch else None

    @property
    def last_keys(self) -> str | None:
        return self.bidirectional.port if self.bidirectional else None

    def spans_in(self, prompt: Sequence[int]) -> list[range]:
        return self.bidirectional.spans_in(prompt) if self.bidirectional else []

    @property
    def flags(self) -> list[str]:
        return list(filter(None, (self.cache_flag, self.is_long)))

    @property
    def inputs(self) -> set[str]:
        named = (self.mask, self.positions, self.last_keys, self.logits_to_keep, *self.flags)
        return {*filter(None, (*named, self.hidden_input)), *self.kv, *self.state, *self.first_call}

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
    variant: str | None = None  # what chose those among the folder's files
    tokenizer: Path | None = None
    eos_tokens: tuple[int, ...] = ()
    placeholders: Mapping[str, int] = field(default_factory=dict)  # modality: token id
    generation: Mapping[str, Any] = field(default_factory=dict)  # the model's sampling defaults
    stated_generation: Mapping[str, Any] = field(default_factory=dict)  # as its files put them
    draft: "PipelineSpec | None" = None  # a smaller model, which guesses this one's tokens
    mtp: "PipelineSpec | None" = None  # this one, with its multi-token-prediction head as decoder
    adapters: tuple[Adapter, ...] = ()

    def __post_init__(self) -> None:
        for destination, source in self.edges.items():
            self._check_ends(source, destination)
        order = self.order  # a cycle also runs against the phases, but it is the better diagnosis
        for destination, source in self.edges.items():
            self._check_direction(source, destination)
        self._check_decoder()
        self._check_carried()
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

    @property
    def adapter_names(self) -> list[str]:
        return [adapter.name for adapter in self.adapters if adapter.name != UNNAMED]

    def adapter(self, name: object) -> Adapter | None:
        """The one for a request that names this, or names None."""
        if name is not None and name not in self.adapter_names:
            known = ", ".join(self.adapter_names) or "none; `adapters` or --adapter loads some"
            raise InputError(f"there is no adapter {name!r:.120}; there are: {known}")
        return next((each for each in self.adapters if each.name == (name or UNNAMED)), None)

    @cached_property
    def vocab_size(self) -> int:
        return (self.decoder.outputs[self.io.logits].shape or (0,))[-1] or 0

    @property
    def position_axes(self) -> int:
        shape = self.decoder.inputs[self.io.positions].shape if self.io.positions else None
        return (shape[0] or 0) if shape and len(shape) == 3 else 1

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

    def modality_of(self, endpoint: str) -> str | None:
        """That of the nearest encoder from which an input comes."""
        if (source := self.edges.get(endpoint)) is None:
            return None
        feeder = self.components[owner(source)]
        if feeder.modality or feeder.every_step:
            return feeder.modality
        found = (self.modality_of(feeder.endpoint(port)) for port in feeder.inputs)
        return next(filter(None, found), None)

    def absent_value(self, component: Component, port: str) -> Array | None:
        """What an input gets when its modality is absent, if it can do without."""
        shape = component.optional.get(port)
        source = self.edges.get(component.endpoint(port))
        if shape is None and source and self.components[owner(source)].modality:
            if not self._is_attended_to(component):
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
        if absent is not None:
            return absent
        if modality := self.modality_of(endpoint):
            raise InputError(f"this model needs {modality} input, and the request has none")
        raise InputError(f"nothing feeds {endpoint}: supply it in `tensors`")

    def feeds(self, component: Component, tokens: Sequence[int], known: Tensors) -> Tensors:
        """A stateless component's inputs, by port."""
        feeds = {p: self.resolve(component.endpoint(p), known) for p in self.data_inputs(component)}
        for name, modality in component.fills.items():
            rows = math.prod(feeds[name].shape[:-1])
            if rows != (count := tokens.count(self.placeholders[modality])):
                raise InputError(
                    f"the prompt has {count} {modality} placeholders for {rows} rows of features"
                )
        if port := component.token_input:
            feeds[port] = np.array([tokens], component.inputs[port].dtype)
        return feeds

    def port(self, endpoint: str, *, output: bool = False) -> Port | None:
        name, _, port = endpoint.partition(".")
        component = self.components.get(name)
        return (component.outputs if output else component.inputs).get(port) if component else None

    def _runs_every_step(self, endpoint: str) -> bool:
        return self.components[owner(endpoint)].every_step

    def _is_attended_to(self, component: Component) -> bool:
        """Whether it is the decoder or computes its cross inputs, which zeros cannot stand for."""
        if component.every_step:
            return component is self.decoder
        return component.name in self.feeders(self.decoder_name)

    def _check_ends(self, source: str, destination: str) -> None:
        edge = f"the edge {source} -> {destination}"
        start, end = self.port(source, output=True), self.port(destination)
        if start is None:
            raise ModelError(f"{edge} starts at an output that does not exist")
        if end is None:
            raise ModelError(f"{edge} ends at an input that does not exist")
        if not end.accepts(start):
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
        for name in filter(None, (decoder.token_input, io.positions, io.last_keys)):
            if (port := decoder.inputs.get(name)) and port.dtype.kind != "i":
                raise ModelError(f"{decoder.endpoint(name)} is {port}, not integers")
        if io.logits_to_keep and decoder.inputs[io.logits_to_keep].dtype.kind != "i":
            raise ModelError(f"{decoder.endpoint(io.logits_to_keep)} is not an integer")
        for flag in io.flags:
            if decoder.inputs[flag].dtype != bool:
                raise ModelError(f"{decoder.endpoint(flag)} is not a bool")
        if io.bidirectional and io.window:
            raise ModelError("`sink_tokens` cannot put a window on a decoder with `bidirectional`")
        if not self.position_axes:
            raise ModelError(f"{io.positions} has no fixed number of axes")
        if io.grids and not self.port(io.grids):
            raise ModelError(f"the grids' input {io.grids} does not exist")
        if fed := sorted(self.edges.keys() & map(decoder.endpoint, io.inputs)):
            raise ModelError(f"an edge ends at {fed[0]}, which the decode loop fills itself")
        for token in (*self.eos_tokens, *self.placeholders.values()):
            if not 0 <= token < self.vocab_size:
                raise ModelError(f"token {token} is outside the vocabulary of {self.vocab_size}")

    def _check_carried(self) -> None:
        """The tensors that go from one call of the decoder to the next."""
        inputs, outputs, io = self.decoder.inputs, self.decoder.outputs, self.io
        if (io.head_size or 0) > _MAX_DECLARED_HEAD_SIZE:
            raise ModelError(f"a head size of {io.head_size} is over {_MAX_DECLARED_HEAD_SIZE:,}")
        for past in io.kv:
            shape = inputs[past].shape or ()
            if len(shape) != 4 or not shape[1] or not (shape[3] or io.head_size):
                raise ModelError(f"{past} is {inputs[past]}, not [batch, heads, tokens, head size]")
            if shape[2]:
                raise ModelError(f"{past} is a static cache of {shape[2]}, which is not supported")
        for past, present in io.state.items():
            port = inputs[past]
            if past in io.kv or present in io.kv.values():
                raise ModelError(f"{past} and {present} cannot be both KV and state")
            if port.shape is None or None in port.shape[1:]:
                raise ModelError(f"the state {past} is {port}: only its first axis may vary")
            if not port.admits(outputs[present].shape):
                raise ModelError(f"the state {past} is {port}, but {present} is {outputs[present]}")
        for past, present in {**io.kv, **io.state, **io.first_call}.items():
            if outputs[present].dtype != inputs[past].dtype:
                raise ModelError(f"{past} and {present} have different types")
        if io.first_call and not io.cache_flag:
            raise ModelError("cross-KV from the first call needs a flag that tells which that is")


def _require_ports(
    component: Component, names: set[Any], ports: Mapping[str, Port], kind: str
) -> None:
    if missing := sorted(names - ports.keys()):
        raise ModelError(f"{component.path.name} has no {kind} named {missing[0]!r}")
