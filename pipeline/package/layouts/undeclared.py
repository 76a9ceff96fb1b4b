"""A manifest's undeclared ports. Each is resolved by a unique type and shape, never by name."""

from collections.abc import Collection

from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.layouts.manifest import Ports


def resolve_step_ports(ports: Ports, graph: Graph, fed: Collection[str]) -> Ports:
    """`fed` names the inputs at which an edge ends."""
    free = _integer_inputs(graph, {*fed, *ports.optional_inputs}, rank=2)
    if ports.token_input or ports.sequence_source == "inputs_embeds" or len(free) != 1:
        return ports
    return ports.model_copy(update={"token_input": free[0]})


def resolve_decoder_ports(
    ports: Ports, graph: Graph, fed: Collection[str], *, is_embedded: bool
) -> Ports:
    """`is_embedded` tells whether an every-step component feeds it."""
    ports = ports.model_copy()
    carried = {*ports.kv_inputs, *(pair.input for pair in ports.state_pairs)}

    def taken() -> set[str | None]:
        named = (ports.token_input, ports.attention_mask_input, ports.position_ids_input)
        last_keys = ports.bidirectional.last_key_input if ports.bidirectional else None
        return {*fed, *carried, *ports.optional_inputs, *named, last_keys}

    if not ports.kv_inputs:
        _refuse_undeclared_kv(graph, taken())
    if ports.attention_mask_input is None and ports.kv_outputs:
        total = graph.axis_name(ports.kv_outputs[0], 2)
        ports.attention_mask_input = _along(graph, _integer_inputs(graph, taken(), rank=2), total)
    source = ports.sequence_source or ("inputs_embeds" if is_embedded else "token_ids")
    if ports.token_input is None and source == "token_ids":
        if len(free := _integer_inputs(graph, taken(), rank=2)) > 1:
            raise ModelError(f"the decoder needs `io.token_input`: is it {' or '.join(free)}?")
        ports.token_input = next(iter(free), None)
    # Some exporters give a mask the axis of the new tokens, so only the mask's presence elsewhere
    # shows that such an input is the positions.
    if ports.position_ids_input is None and ports.attention_mask_input:
        new = graph.axis_name(ports.token_input or ports.inputs_embeds_input or "", 1)
        free = [name for rank in (2, 3) for name in _integer_inputs(graph, taken(), rank)]
        ports.position_ids_input = _along(graph, free, new)
    ports.logits_output = ports.logits_output or _logits(ports, graph)
    return ports


def _integer_inputs(graph: Graph, taken: Collection[str | None], rank: int) -> list[str]:
    return [
        name
        for name, port in graph.inputs.items()
        if name not in taken and port.dtype.kind == "i" and len(port.shape or ()) == rank
    ]


def _along(graph: Graph, names: list[str], axis: str | None) -> str | None:
    found = [name for name in names if axis and graph.axis_name(name, -1) == axis]
    return found[0] if len(found) == 1 else None


def _refuse_undeclared_kv(graph: Graph, taken: Collection[str | None]) -> None:
    for name, port in graph.inputs.items():
        grows = port.shape is not None and len(port.shape) == 4 and port.shape[2] is None
        if grows and name not in taken and port in graph.outputs.values():
            raise ModelError(f"the decoder needs `io.kv_inputs` and `io.kv_outputs`, for {name}")


def _logits(ports: Ports, graph: Graph) -> str:
    taken = {*ports.kv_outputs, *(pair.output for pair in ports.state_pairs), ports.hidden_output}
    others = {name: port for name, port in graph.outputs.items() if name not in taken}
    found = [n for n, port in others.items() if len(others) == 1 or len(port.shape or ()) == 3]
    if len(found) != 1:
        raise ModelError("the decoder needs `io.logits_output`")
    return found[0]
