"""Wiring graphs by the names that exporters give their ports, for layouts that declare no edges."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.package.graph import Graph, Port
from greenroom.pipeline.package.layouts.completion import DEFAULT_CONTEXT, complete
from greenroom.pipeline.package.spec import Component, DecoderIO, PipelineSpec

DECODER = "decoder"

_AUDIO_INPUTS = {"audio_features", "audio_embeds", "input_features", "input_values"}


@dataclass(frozen=True)
class Part:
    """A graph and its place in the pipeline.

    A port's role is its name, unless `inputs` or `outputs` (role: name) say otherwise. A name may
    hold `%d` for a layer number.
    """

    graph: Graph
    every_step: bool = False
    modality: str | None = None
    inputs: Mapping[str, str] = field(default_factory=dict)
    outputs: Mapping[str, str] = field(default_factory=dict)
    fills: Mapping[str, str] = field(default_factory=dict)

    def input(self, *roles: str) -> str | None:
        """The graph's port for the first of these roles that it has."""
        names = (name for role in roles for name in (self.inputs.get(role), role))
        ports = self.graph.inputs
        return next((name for name in names if name in ports), None)

    def output_for(self, *wanted: str) -> str | None:
        ports = self.graph.outputs
        known = {name: name for name in ports} | {_role(n, self.outputs): n for n in ports}
        return next((known[name] for name in wanted if name in known), None)

    def sources_of(self, port: str) -> list[str]:
        """The roles and names that an output which feeds this input may have."""
        return [present_name(name) for name in (_role(port, self.inputs), port)]


def present_name(name: str) -> str:
    return re.sub("past_key_values|past", "present", name, count=1)


def modality_by_inputs(names: Iterable[str]) -> str | None:
    for name in names:
        if name in _AUDIO_INPUTS:
            return "audio"
        if name == "pixel_values":
            return "image"
    return None


def encoder_modality(inputs: Iterable[str]) -> str:
    """Of an encoder that the decoder attends to."""
    if (modality := modality_by_inputs(inputs)) is None:
        raise ModelError("an encoder of text is not supported, only of sound or pictures")
    return modality


def is_kv(name: str, port: Port) -> bool:
    """Whether a carried tensor grows with the tokens. The other kind is replaced whole."""
    words = set(re.split("[^a-z]+", name.replace("past_key_values", "")))
    if words & {"conv", "recurrent", "ssm"}:
        return False
    return bool(words & {"key", "value"}) or None in (port.shape or ())[1:]


def decoder_io(decoder: Part, head_size: int | None = None) -> DecoderIO:
    """Layers are found from the ports: their numbers have gaps, and some share a cache."""
    flag = decoder.input("use_cache_branch")
    kv: dict[str, str] = {}
    state: dict[str, str] = {}
    first_call: dict[str, str] = {}
    for name, port in decoder.graph.inputs.items():
        if present := decoder.output_for(*decoder.sources_of(name)):
            if ".encoder." not in name:
                (kv if is_kv(name, port) else state)[name] = present
            elif flag:
                first_call[name] = present
    return DecoderIO(
        logits=decoder.output_for("logits") or decoder.outputs.get("logits", "logits"),
        mask=decoder.input("attention_mask"),
        positions=decoder.input("position_ids", "cache_position"),
        kv=kv,
        head_size=head_size,
        state=state,
        cache_flag=flag,
        first_call=first_call,
        logits_to_keep=decoder.input("num_logits_to_keep", "logits_to_keep"),
    )


def wire(
    folder: Path,
    parts: Mapping[str, Part],
    *,
    head_size: int | None,
    context: int | None,
    **declared: Any,
) -> PipelineSpec:
    """`parts` come in running order, with `DECODER` last. `declared` goes to the spec as it is."""
    io = decoder_io(parts[DECODER], head_size)
    components: dict[str, Component] = {}
    edges: dict[str, str] = {}
    for name, part in parts.items():
        tokens = part.input("input_ids", "decoder_input_ids")
        filled = {tokens, *(io.inputs if name == DECODER else ())}
        optional = {}
        for port, kind in part.graph.inputs.items():
            if port in filled:
                continue
            if source := _find_source(part.sources_of(port), components, parts):
                edges[f"{name}.{port}"] = source
            elif part.every_step:
                optional[port] = _without_encoder(part, port, kind)
        components[name] = Component(
            name=name,
            path=part.graph.path,
            inputs=part.graph.inputs,
            outputs=part.graph.outputs,
            every_step=part.every_step,
            modality=part.modality,
            token_input=tokens,
            optional=optional,
            fills=part.fills,
        )
    context = context or DEFAULT_CONTEXT
    spec = PipelineSpec(folder, components, edges, DECODER, io, context, **declared)
    return complete(spec, {name: part.graph for name, part in parts.items()})


def _role(port: str, roles: Mapping[str, str]) -> str:
    for role, template in roles.items():
        if match := re.fullmatch(re.escape(template).replace("%d", r"(\d+)", 1), port):
            return ".".join((role, *match.groups()))
    return port


def _find_source(
    wanted: list[str], earlier: Mapping[str, Component], parts: Mapping[str, Part]
) -> str | None:
    for component in reversed(list(earlier.values())):
        if port := parts[component.name].output_for(*wanted):
            return component.endpoint(port)
    return None


def _without_encoder(part: Part, name: str, port: Port) -> tuple[int, ...]:
    """Features whose encoder was left out of the package are an empty list."""
    if _role(name, part.inputs).endswith("_features") and port.shape and port.shape[0] is None:
        return tuple(size or 0 for size in port.shape)
    raise ModelError(f"{part.graph.path.name} has the input {name!r}, which is not supported")
