"""A small graph that writes features over placeholder rows, where an export leaves that undone."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.files import home, write_atomically
from greenroom.pipeline.package.graph import Graph, Port
from greenroom.pipeline.package.layouts.conventions import Part

_EMBEDS = "inputs_embeds"
_LOOKED_UP = "token_embeds"


def splice(embedding: Graph, encoders: Sequence[Part], placeholders: Mapping[str, int]) -> Part:
    """The every-step component that goes between `embedding` and the decoder."""
    embeds = embedding.outputs[_main_output(embedding, _EMBEDS)]
    features = {}
    for encoder in encoders:
        name = _main_output(encoder.graph, f"{encoder.modality}_features")
        features[name] = (str(encoder.modality), encoder.graph.outputs[name])
    content = _build(embeds, features, placeholders).SerializeToString()
    path = home() / "generated" / f"splice-{hashlib.sha256(content).hexdigest()[:24]}.onnx"
    write_atomically(path, content)
    fills = {name: modality for name, (modality, _) in features.items()}
    return Part(Graph(path), every_step=True, inputs={_EMBEDS: _LOOKED_UP}, fills=fills)


def _main_output(graph: Graph, name: str) -> str:
    outputs = graph.outputs
    if name not in outputs and len(outputs) != 1:
        raise ModelError(f"{graph.path.name} has no output named {name!r}")
    return name if name in outputs else next(iter(outputs))


def _build(
    embeds: Port, features: Mapping[str, tuple[str, Port]], placeholders: Mapping[str, int]
) -> onnx.ModelProto:
    ports = [embeds, *(port for _, port in features.values())]
    widths = {port.shape[-1] for port in ports if port.shape} - {None}
    if len(widths) != 1:
        raise ModelError(f"embeddings and features need one width: {', '.join(map(str, ports))}")
    width, code = widths.pop(), helper.np_dtype_to_tensor_dtype
    graph = onnx.GraphProto(name="splice")

    def declare(name: str, dtype: np.dtype[np.generic], *shape: str | int | None) -> None:
        graph.input.append(helper.make_tensor_value_info(name, code(dtype), shape))

    def constant(name: str, value: object) -> str:
        graph.initializer.append(numpy_helper.from_array(np.array(value, np.int64), name))
        return name

    def node(operator: str, *inputs: str, **attributes: int) -> str:
        output = f"{operator}_{len(graph.node)}"
        graph.node.append(helper.make_node(operator, inputs, [output], output, **attributes))  # type: ignore[arg-type]
        return output

    declare("input_ids", np.dtype(np.int64), "batch", "tokens")
    declare(_LOOKED_UP, embeds.dtype, "batch", "tokens", width)
    merged, as_rows = _LOOKED_UP, constant("as_rows", [-1, width])
    for name, (modality, port) in features.items():
        if not 0 <= placeholders[modality] < 2**63:
            raise ModelError(f"{placeholders[modality]} cannot be the {modality} token's id")
        leading = len(port.shape or (None, None)) - 1
        declare(name, port.dtype, *(f"{modality}_{axis}" for axis in range(leading)), width)
        is_placeholder = node("Equal", "input_ids", constant(modality, placeholders[modality]))
        places = node("Transpose", node("NonZero", is_placeholder))
        rows = node("Cast", node("Reshape", name, as_rows), to=code(embeds.dtype))
        merged = node("ScatterND", merged, places, rows)
    graph.node[-1].output[0] = _EMBEDS
    shape = ("batch", "tokens", width)
    graph.output.append(helper.make_tensor_value_info(_EMBEDS, code(embeds.dtype), shape))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
