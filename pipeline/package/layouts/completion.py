"""What every layout leaves unsaid, from the graphs and from the files that lie beside them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from greenroom.pipeline.files import file_within, is_file, read_settings
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.layouts.alignment_heads import find_alignment
from greenroom.pipeline.package.layouts.manifest import Tokens
from greenroom.pipeline.package.layouts.tracing import (
    placeholder_of,
    position_limits,
    rotary_switches,
)
from greenroom.pipeline.package.settings import read_as
from greenroom.pipeline.package.spec import MAX_CONTEXT, Component, PipelineSpec

DEFAULT_CONTEXT = 4096
_CONFIGS = ("config.json", "generation_config.json")  # the later overrides


def complete(spec: PipelineSpec, graphs: Mapping[str, Graph]) -> PipelineSpec:
    """Where a reader's spec and a graph disagree, the graph wins."""
    for path in filter(is_file, spec.folder.iterdir()):
        if path.suffix in (".json", ".jinja"):  # the template and processors open these later
            file_within(spec.folder, path.name)
    if spec.tokenizer is None and is_file(spec.folder / "tokenizer.json"):
        spec = replace(spec, tokenizer=file_within(spec.folder, "tokenizer.json"))
    decoder, io = graphs[spec.decoder_name], spec.io
    limits = [
        *position_limits(decoder, io.positions, io.kv),
        *rotary_switches(decoder, io.mask, io.positions),
    ]
    placeholders, components = dict(spec.placeholders), dict(spec.components)
    for component in spec.step_components:
        fills = dict(component.fills)
        for port, modality in _feature_lists(spec, component).items():
            token = placeholder_of(graphs[component.name], str(component.token_input), port)
            if token is None:
                token = placeholders.get(modality)
            elif len(component.inputs[port].shape or ()) == 2:
                fills[port] = modality
            if token is None:
                token = _named_token(spec, f"{modality}_token")
            if token is not None:
                placeholders[modality] = token
        components[component.name] = replace(component, fills=fills)
    held = [port for port in decoder.inputs if spec.decoder.endpoint(port) in spec.held_inputs]
    if held and io.kv:
        model, generation = (read_settings(spec.folder, name) for name in _CONFIGS)
        io = replace(io, alignment=find_alignment(model | generation, decoder, held))
    return replace(
        spec,
        components=components,
        io=replace(io, grids=_grids(spec)),
        context=min(spec.context, MAX_CONTEXT, *limits),
        files=sorted({file for graph in graphs.values() for file in graph.files()}),
        eos_tokens=spec.eos_tokens or _end_tokens(spec),
        placeholders=placeholders,
    )


def _feature_lists(spec: PipelineSpec, component: Component) -> dict[str, str]:
    """The modality of each input that holds any number of an encoder's rows, or none."""
    found = {}
    for port in spec.data_inputs(component) if component.token_input else ():
        absent = spec.absent_value(component, port)
        modality = spec.modality_of(component.endpoint(port))
        if modality and absent is not None and not absent.size:
            found[port] = modality
    return found


def _grids(spec: PipelineSpec) -> str | None:
    if spec.position_axes == 1:
        return None
    for encoder in (component for component in spec.order if component.modality == "image"):
        for name, port in encoder.inputs.items():
            if port.dtype.kind == "i" and port.shape and port.shape[1:] == (3,):
                return encoder.endpoint(name)
    return None


def _end_tokens(spec: PipelineSpec) -> tuple[int, ...]:
    for name in reversed(_CONFIGS):
        if tokens := read_as(Tokens, spec.folder, name).eos_token_id:
            return tuple(token for token in tokens if 0 <= token < spec.vocab_size)
    token = _named_token(spec, "eos_token")
    return () if token is None else (token,)


def _named_token(spec: PipelineSpec, key: str) -> int | None:
    number = named_token(spec.folder, spec.tokenizer, key) if spec.tokenizer else None
    return number if number in range(spec.vocab_size) else None


def named_token(folder: Path, tokenizer: Path, key: str) -> int | None:
    """The id of a token that the tokenizer's config gives as text."""
    from greenroom.pipeline.prompt.text import vocabulary  # most packages state their ids

    text = vocabulary.named_tokens(vocabulary.read_config(folder)).get(key)
    if text is None:
        return None
    added = vocabulary.compile_tokenizer(tokenizer).added_tokens
    return next((n for n, token in added.items() if token.content == text), None)
