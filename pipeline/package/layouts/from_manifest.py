"""From a folder with an `inference_metadata.yaml` to a `PipelineSpec`."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.files import file_within, read_settings
from greenroom.pipeline.package.drafts import with_mtp
from greenroom.pipeline.package.graph import Graph, Port
from greenroom.pipeline.package.layouts import manifest as schema
from greenroom.pipeline.package.layouts.completion import DEFAULT_CONTEXT, complete
from greenroom.pipeline.package.layouts.spelling import unknown_keys
from greenroom.pipeline.package.layouts.undeclared import resolve_decoder_ports, resolve_step_ports
from greenroom.pipeline.package.layouts.workflow.translation import translated
from greenroom.pipeline.package.spans import Bidirectional
from greenroom.pipeline.package.spec import Component, DecoderIO, LengthSwitch, PipelineSpec, owner

logger = logging.getLogger(__name__)

_MAX_ABSENT_VALUES = 1 << 28
_MODALITIES = {"vision_encoder": "image", "audio_encoder": "audio"}
_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"}


def read(path: Path) -> PipelineSpec:
    content = read_settings(path.parent, path.name)
    if not content:
        raise ModelError(f"{path} is empty")
    if isinstance(content.get("pipeline"), dict) and "workflow" in content["pipeline"]:
        content = translated(path.parent, content)
    for warning in unknown_keys(content, schema.Manifest):
        logger.warning("%s: %s", path, warning)
    reader = _Reader(path.parent, schema.Manifest.model_validate(content))
    spec = reader.spec()
    try:
        return with_mtp(spec, reader.mtp_spec(mtp)) if (mtp := reader.manifest.mtp) else spec
    except ModelError as error:
        logger.warning("%s: `mtp` is not used: %s", path, error)
        return spec


class _Reader:
    def __init__(self, folder: Path, manifest: schema.Manifest) -> None:
        if lacking := sorted(set(manifest.required_capabilities) - schema.CAPABILITIES):
            raise ModelError(f"it requires what is not supported: {', '.join(lacking)}")
        self.folder, self.manifest = folder, manifest
        self.pipeline = pipeline = manifest.pipeline or _lone_decoder(folder)
        self.decoding = _decoding_strategy(pipeline)
        self.decoder = str(self.decoding.decoder)
        self.phases = _phases(pipeline, self.decoder)
        self.graphs = {
            name: Graph(file_within(folder, entry.filename))
            for name, entry in pipeline.models.items()
        }
        declared = pipeline.models[self.decoder].io or manifest.model.io or schema.Ports()
        if pipeline.positions and not declared.position_ids_input:
            declared = declared.model_copy(update={"position_ids_input": pipeline.positions.input})
        self.edges = self._edges(declared)
        self.ports = {name: self._ports(name, declared) for name in pipeline.models}

    def spec(self) -> PipelineSpec:
        pipeline, manifest = self.pipeline, self.manifest
        tokenizer = pipeline.models[self.decoder].tokenizer
        image_ids = (pipeline.vision.image_token_id, pipeline.vision.image_placeholder_token_id)
        limit = {"max_tokens": self.decoding.max_tokens} if self.decoding.max_tokens else {}
        spec = PipelineSpec(
            folder=self.folder,
            components={name: self._component(name) for name in pipeline.models},
            edges=self.edges,
            decoder_name=self.decoder,
            io=self._decoder_io(),
            context=manifest.model.max_sequence_length or DEFAULT_CONTEXT,
            tokenizer=file_within(self.folder, tokenizer) if tokenizer else None,
            eos_tokens=tuple(manifest.tokens.eos_token_id),
            placeholders=next(({"image": token} for token in image_ids if token is not None), {}),
            generation=manifest.generation.defaults() | limit,
            stated_generation=manifest.generation.stated() | limit,
        )
        for edge in pipeline.dataflow:
            port, said = spec.port(edge.destination), edge.dtype
            if port and said and _DTYPE_ALIASES.get(said, said) != port.dtype.name:
                raise ModelError(f"{edge.destination} is {port.dtype}, but its edge says {said}")
        return complete(spec, self.graphs)

    def mtp_spec(self, mtp: schema.Mtp) -> PipelineSpec:
        """The package with that head in its decoder's place."""
        entry = schema.ComponentEntry(filename=mtp.filename, io=mtp.io)
        models = self.pipeline.models | {self.decoder: entry}
        pipeline = self.pipeline.model_copy(update={"models": models})
        spec = _Reader(self.folder, self.manifest.model_copy(update={"pipeline": pipeline})).spec()
        return replace(spec, io=replace(spec.io, hidden_input=mtp.hidden_input))

    def _runs_every_step(self, name: str) -> bool:
        return name in self.phases and self.phases[name].run_on != "prompt_only"

    def _edges(self, decoder: schema.Ports) -> dict[str, str]:
        edges: dict[str, str] = {}
        for edge in self.pipeline.dataflow:
            if edges.setdefault(edge.destination, edge.source) != edge.source:
                raise ModelError(f"two edges end at {edge.destination}")
        # What the decoder reads of its encoder needs no edge in the manifest.
        offered = {
            f"{name}.{output}": port
            for name, graph in self.graphs.items()
            if not self._runs_every_step(name)
            for output, port in graph.outputs.items()
        }
        for past, present in _paired(decoder, "cross_kv").items():
            if (end := f"{self.decoder}.{past}") not in edges:
                found = [name for name in offered if name.partition(".")[2] == present]
                edges[end] = _only_source(found, end)
        if states := self.graphs[self.decoder].inputs.get(
            decoder.encoder_hidden_states_input or ""
        ):
            if (end := f"{self.decoder}.{decoder.encoder_hidden_states_input}") not in edges:
                found = [name for name, port in offered.items() if states.accepts(port)]
                edges[end] = _only_source(found, end)
        return edges

    def _ports(self, name: str, decoder: schema.Ports) -> schema.Ports:
        sources = {end.partition(".")[2]: s for end, s in self.edges.items() if owner(end) == name}
        if name == self.decoder:
            is_embedded = any(self._runs_every_step(owner(s)) for s in sources.values())
            return resolve_decoder_ports(
                decoder, self.graphs[name], sources, is_embedded=is_embedded
            )
        ports = self.pipeline.models[name].io or schema.Ports()
        if ports.state_pairs or ports.kv_inputs:
            raise ModelError(f"{name}: KV and state are supported on the decoder alone")
        if self._runs_every_step(name):
            return resolve_step_ports(ports, self.graphs[name], sources)
        return ports

    def _component(self, name: str) -> Component:
        graph, ports, every_step = self.graphs[name], self.ports[name], self._runs_every_step(name)
        if "." in name:
            raise ModelError(f"the component name {name!r} has a dot")
        if every_step and self.phases[name].when_present:
            raise ModelError(f"{name}: `when_present` is supported on prompt-only components alone")
        return Component(
            name=name,
            path=graph.path,
            inputs=self._with_axes(graph.inputs) if name == self.decoder else graph.inputs,
            outputs=graph.outputs,
            every_step=every_step,
            modality=None if every_step else self._modality(name),
            token_input=ports.token_input,
            optional={
                port: _absent_shape(optional.absent, graph.inputs.get(port), f"{name}.{port}")
                for port, optional in ports.optional_inputs.items()
            },
        )

    def _modality(self, name: str) -> str | None:
        """Components with one `when_present` key share the modality that any of them shows."""
        key = self.phases[name].when_present
        sharers = [other for other, phase in self.phases.items() if phase.when_present == key]
        for other in [name, *sharers] if key else [name]:
            if self.ports[other].audio_features_input:
                return "audio"
            if modality := _MODALITIES.get(self.pipeline.models[other].type):
                return modality
        return key

    def _with_axes(self, inputs: dict[str, Port]) -> Mapping[str, Port]:
        """The manifest tells how many axes positions have where the graph leaves it open."""
        name, positions = self.ports[self.decoder].position_ids_input or "", self.pipeline.positions
        shape = inputs[name].shape if name in inputs else ()
        if positions and positions.rank > 1 and (shape is None or (shape[2:] and not shape[0])):
            return inputs | {name: Port(inputs[name].dtype, (positions.rank, None, None))}
        return inputs

    def _decoder_io(self) -> DecoderIO:
        ports, attention = self.ports[self.decoder], self.manifest.model.attention
        # Exporters declare a window for models in which only some layers have one, so a window
        # alone proves nothing. With `sink_tokens`, which no graph states, it is an instruction.
        has_own_window = any(self.graphs[self.decoder].windows())
        is_imposed = attention.sink_tokens is not None and not has_own_window
        switch = ports.length_switch
        return DecoderIO(
            logits=str(ports.logits_output),
            mask=ports.attention_mask_input,
            positions=ports.position_ids_input,
            kv=_paired(ports, "kv"),
            head_size=attention.head_dim,
            state={pair.input: pair.output for pair in ports.state_pairs},
            window=attention.sliding_window if is_imposed else None,
            sinks=(attention.sink_tokens or 0) if is_imposed and attention.sliding_window else 0,
            bidirectional=_bidirectional(ports.bidirectional) if ports.bidirectional else None,
            switch=LengthSwitch(switch.input, switch.after) if switch else None,
            hidden=ports.hidden_output,
        )


def _bidirectional(spans: schema.Spans) -> Bidirectional:
    return Bidirectional(spans.last_key_input, frozenset(spans.token_ids), spans.max_span)


def _lone_decoder(folder: Path) -> schema.Pipeline:
    as_text = folder / "model.onnx.textproto"
    filename = as_text.name if as_text.exists() else "model.onnx"
    return schema.Pipeline(
        models={"decoder": schema.ComponentEntry(filename=filename)},
        strategy=schema.Strategy(kind="autoregressive", decoder="decoder"),
    )


def _stages(strategy: schema.Strategy) -> Iterator[schema.Stage]:
    for stage in strategy.stages:
        yield stage
        yield from _stages(stage.strategy)


def _decoding_strategy(pipeline: schema.Pipeline) -> schema.Strategy:
    strategies = [pipeline.strategy, *(stage.strategy for stage in _stages(pipeline.strategy))]
    found = [strategy for strategy in strategies if strategy.kind == "autoregressive"]
    if len(found) != 1:
        raise ModelError(f"there must be one autoregressive stage, not {len(found)}")
    if found[0].decoder not in pipeline.models:
        raise ModelError(f"the decoder {found[0].decoder!r} is not in `models`")
    return found[0]


def _phases(pipeline: schema.Pipeline, decoder: str) -> dict[str, schema.Phase]:
    """Every component's: as `phases` says, or else as its stage does."""
    if unknown := sorted(pipeline.phases.keys() - pipeline.models.keys()):
        raise ModelError(f"`phases` names {unknown[0]!r}, which is not in `models`")
    staged = {stage.strategy.model: stage.run_on for stage in _stages(pipeline.strategy)}
    phases = {n: schema.Phase(run_on=staged.get(n) or "prompt_only") for n in pipeline.models}
    phases |= pipeline.phases
    return phases | {decoder: phases[decoder].model_copy(update={"run_on": "every_step"})}


def _paired(ports: schema.Ports, kind: str) -> dict[str, str]:
    inputs, outputs = getattr(ports, f"{kind}_inputs"), getattr(ports, f"{kind}_outputs")
    if len(inputs) != len(outputs):
        raise ModelError(f"`{kind}_inputs` and `{kind}_outputs` differ in length")
    if any(len(set(names)) < len(names) for names in (inputs, outputs)):
        raise ModelError(f"`{kind}_inputs` or `{kind}_outputs` name a port twice")
    return dict(zip(inputs, outputs, strict=True))


def _only_source(found: list[str], end: str) -> str:
    if len(found) != 1:
        raise ModelError(f"{len(found)} outputs could feed {end}: give it an edge in `dataflow`")
    return found[0]


def _absent_shape(absent: schema.Absent, port: Port | None, endpoint: str) -> tuple[int, ...]:
    """A symbol takes the size that the graph fixes for its axis."""
    fixed = dict(enumerate(port.shape or ())) if port else {}
    shape = []
    for axis, size in enumerate(absent.shape):
        if (bound := fixed.get(axis) if isinstance(size, str) else size) is None:
            raise ModelError(f"the absent shape of {endpoint} has the unbound symbol {size!r}")
        shape.append(bound)
    if math.prod(filter(None, shape)) > _MAX_ABSENT_VALUES:
        raise ModelError(f"the absent shape of {endpoint} is too large: {shape}")
    return tuple(shape)
