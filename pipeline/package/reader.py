"""From a folder with an `inference_metadata.yaml` to a `PipelineSpec`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from greenroom.pipeline.errors import ModelError, one_line
from greenroom.pipeline.files import read_mapping
from greenroom.pipeline.package import manifest as schema
from greenroom.pipeline.package.graph import Graph, file_within
from greenroom.pipeline.package.spec import Component, DecoderIO, PipelineSpec

DEFAULT_CONTEXT = 4096
_MODALITIES = {"vision_encoder": "image", "audio_encoder": "audio"}
_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"}


def find_manifest(folder: Path) -> Path | None:
    return next((folder / name for name in schema.FILE_NAMES if (folder / name).is_file()), None)


def read_package(folder: Path) -> PipelineSpec:
    path = find_manifest(folder)
    if path is None:
        raise ModelError(f"{folder} has no {schema.FILE_NAMES[0]}")
    content = read_mapping(path)
    if not content:
        raise ModelError(f"{path} is empty")
    try:
        if isinstance(content.get("pipeline"), dict) and "workflow" in content["pipeline"]:
            raise ModelError("the `pipeline.workflow` form is not supported")
        return _build(folder.absolute(), schema.Manifest.model_validate(content))
    except (ValidationError, ModelError) as error:
        raise ModelError(f"{path}: {one_line(error)}") from None


def _build(folder: Path, manifest: schema.Manifest) -> PipelineSpec:
    if lacking := sorted(set(manifest.required_capabilities) - schema.CAPABILITIES):
        raise ModelError(f"it requires what is not supported: {', '.join(lacking)}")
    pipeline = manifest.pipeline or _lone_decoder(folder)
    decoding = _decoding_strategy(pipeline)
    decoder = str(decoding.decoder)
    if unknown := sorted(pipeline.phases.keys() - pipeline.models.keys()):
        raise ModelError(f"`phases` names {unknown[0]!r}, which is not in `models`")

    ports = {name: entry.io or schema.Ports() for name, entry in pipeline.models.items()}
    ports[decoder] = pipeline.models[decoder].io or manifest.model.io or schema.Ports()
    graphs = {name: Graph(file_within(folder, e.filename)) for name, e in pipeline.models.items()}
    tokenizer = pipeline.models[decoder].tokenizer
    if tokenizer is None and (folder / "tokenizer.json").exists():
        tokenizer = "tokenizer.json"
    vision = pipeline.vision
    image_ids = (vision.image_token_id, vision.image_placeholder_token_id)
    declared_context = manifest.model.max_sequence_length or DEFAULT_CONTEXT

    spec = PipelineSpec(
        folder=folder,
        components={
            name: _component(name, pipeline, ports[name], graph, is_decoder=name == decoder)
            for name, graph in graphs.items()
        },
        edges=_edges(pipeline),
        decoder_name=decoder,
        io=_decoder_io(manifest, pipeline, ports[decoder], graphs[decoder]),
        context=min([declared_context, *_rotary_lengths(graphs[decoder])]),
        files=sorted({file for graph in graphs.values() for file in graph.files()}),
        tokenizer=file_within(folder, tokenizer) if tokenizer else None,
        eos_tokens=tuple(manifest.tokens.eos_token_id),
        placeholders=next(({"image": token} for token in image_ids if token is not None), {}),
        generation=_generation_defaults(manifest.generation, decoding),
    )
    for edge in pipeline.dataflow:
        port = spec.port(edge.destination)
        if port and edge.dtype and _DTYPE_ALIASES.get(edge.dtype, edge.dtype) != port.dtype.name:
            raise ModelError(f"{edge.destination} is {port.dtype}, but its edge says {edge.dtype}")
    return spec


def _lone_decoder(folder: Path) -> schema.Pipeline:
    as_text = folder / "model.onnx.textproto"
    filename = as_text.name if as_text.exists() else "model.onnx"
    return schema.Pipeline(
        models={"decoder": schema.ComponentEntry(filename=filename)},
        strategy=schema.Strategy(kind="autoregressive", decoder="decoder"),
    )


def _decoding_strategy(pipeline: schema.Pipeline) -> schema.Strategy:
    def flatten(strategy: schema.Strategy) -> Iterator[schema.Strategy]:
        yield strategy
        for stage in strategy.stages:
            yield from flatten(stage.strategy)

    found = [s for s in flatten(pipeline.strategy) if s.kind == "autoregressive"]
    if len(found) != 1:
        raise ModelError(f"there must be one autoregressive stage, not {len(found)}")
    if found[0].decoder not in pipeline.models:
        raise ModelError(f"the decoder {found[0].decoder!r} is not in `models`")
    return found[0]


def _component(
    name: str, pipeline: schema.Pipeline, ports: schema.Ports, graph: Graph, *, is_decoder: bool
) -> Component:
    if "." in name:
        raise ModelError(f"the component name {name!r} has a dot")
    for key in ("state_pairs", "cross_kv_inputs", "static_cache"):
        if getattr(ports, key):
            raise ModelError(f"`io.{key}` is not supported")
    phase = pipeline.phases.get(name, schema.Phase(run_on="prompt_only"))
    every_step = is_decoder or phase.run_on != "prompt_only"
    if every_step and phase.when_present:
        raise ModelError(f"{name}: `when_present` is supported on prompt-only components alone")
    modality = phase.when_present or _MODALITIES.get(pipeline.models[name].type)
    return Component(
        name=name,
        path=graph.path,
        inputs=graph.inputs,
        outputs=graph.outputs,
        every_step=every_step,
        modality=None if every_step else modality,
        token_input=ports.token_input,
        optional={port: tuple(o.absent.shape) for port, o in ports.optional_inputs.items()},
    )


def _edges(pipeline: schema.Pipeline) -> dict[str, str]:
    edges: dict[str, str] = {}
    for edge in pipeline.dataflow:
        if edges.setdefault(edge.destination, edge.source) != edge.source:
            raise ModelError(f"two edges end at {edge.destination}")
    return edges


def _decoder_io(
    manifest: schema.Manifest, pipeline: schema.Pipeline, ports: schema.Ports, graph: Graph
) -> DecoderIO:
    if len(ports.kv_inputs) != len(ports.kv_outputs):
        raise ModelError("`kv_inputs` and `kv_outputs` differ in length")
    if any(len(set(names)) < len(names) for names in (ports.kv_inputs, ports.kv_outputs)):
        raise ModelError("`kv_inputs` or `kv_outputs` name a port twice")
    positions = pipeline.positions
    if positions and positions.rank != 1:
        raise ModelError("positions with several axes are not supported")
    others = [name for name in graph.outputs if name not in ports.kv_outputs]
    if ports.logits_output is None and len(others) != 1:
        raise ModelError("the decoder needs `io.logits_output`")

    # Exporters declare a window for models in which only some layers have one, so a window
    # alone proves nothing. With `sink_tokens`, which no graph states, it is an instruction.
    attention = manifest.model.attention
    is_imposed = attention.sink_tokens is not None and not any(graph.windows())
    return DecoderIO(
        logits=ports.logits_output or others[0],
        mask=ports.attention_mask_input,
        positions=ports.position_ids_input or (positions.input if positions else None),
        kv=dict(zip(ports.kv_inputs, ports.kv_outputs, strict=True)),
        head_size=attention.head_dim,
        window=attention.sliding_window if is_imposed else None,
        sinks=(attention.sink_tokens or 0) if is_imposed and attention.sliding_window else 0,
    )


def _rotary_lengths(graph: Graph) -> Iterator[int]:
    """Positions past a rotary table cannot be computed, whatever the manifest claims."""
    for node in graph.nodes("GroupQueryAttention"):
        if len(node.input) > 7 and node.input[7] in graph.initializers:
            yield from graph.initializers[node.input[7]].dims[:1]


def _generation_defaults(generation: schema.Generation, stage: schema.Strategy) -> dict[str, Any]:
    defaults = generation.model_dump(exclude={"do_sample"}, exclude_none=True)
    defaults["temperature"] = defaults.get("temperature", 1.0) if generation.do_sample else 0.0
    return defaults | ({"max_tokens": stage.max_tokens} if stage.max_tokens else {})
