"""A first manifest for a user's own graphs, guessed from their ports."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from greenroom.pipeline.errors import InputError, one_line
from greenroom.pipeline.files import file_within
from greenroom.pipeline.package.graph import Graph, Port
from greenroom.pipeline.package.layouts import manifest
from greenroom.pipeline.package.layouts.conventions import is_kv, modality_by_inputs, present_name
from greenroom.pipeline.package.reader import is_described, is_export
from greenroom.pipeline.package.spec import owner

_HEADER = "A draft, guessed from the graphs' ports. Check the edges and the phases."
_TYPES = {"image": "vision_encoder", "audio": "audio_encoder", None: "encoder"}


def write_draft(folder: Path) -> Path:
    """Returns the new manifest. It never overwrites one, nor hides another layout behind one."""
    if is_described(folder) or is_export(folder):
        raise InputError(f"{folder} is a package already, so it needs no draft")
    draft = _Draft(folder, _find_graphs(folder))
    comments = "".join(f"# {' '.join(note.split())}\n" for note in (_HEADER, *draft.notes()))
    text = yaml.safe_dump(draft.content(), sort_keys=False, default_flow_style=None, width=100)
    path = folder / manifest.FILE_NAMES[0]
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(comments + text)
    except OSError as error:
        raise InputError(f"cannot write {path}: {one_line(error)}") from error
    return path


def _find_graphs(folder: Path) -> dict[str, Graph]:
    graphs: dict[str, Graph] = {}
    patterns = ("*.onnx", "*.onnx.textproto", "*/*.onnx")
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        stem = path.name.rpartition(".onnx")[0]
        name = path.parent.name if stem == "model" and path.parent != folder else stem
        if (name := name.replace(".", "_")) in graphs:
            raise InputError(f"{graphs[name].path} and {path} would both be named {name!r}")
        graphs[name] = Graph(file_within(folder, path.relative_to(folder).as_posix()))
    if not graphs:
        raise InputError(f"there are no ONNX graphs in {folder}")
    return graphs


class _Draft:
    def __init__(self, folder: Path, graphs: Mapping[str, Graph]) -> None:
        self.folder, self.graphs = folder, graphs
        self.decoder = max(graphs, key=lambda name: _likeness_to_a_decoder(graphs[name]))
        self.carried = _carried(graphs[self.decoder])
        self.io: dict[str, dict[str, Any]] = {name: {} for name in graphs}
        self.edges: dict[str, str] = {}
        self._link(lambda end, source: _port_name(source) == present_name(_port_name(end)))
        self._link(lambda end, source: _port_name(source) == _port_name(end))
        self._find_loop_ports()
        self._link(lambda end, source: self._input(end) == self._output(source), once=True)
        self._link(lambda end, source: True, once=True)

    def content(self) -> dict[str, Any]:
        pipeline = {
            "models": {name: self._entry(name) for name in self.graphs},
            "dataflow": [{"from": source, "to": end} for end, source in self.edges.items()],
            "strategy": {"kind": "autoregressive", "decoder": self.decoder},
            "phases": {
                name: {"run_on": "every_step" if self._sees_tokens(name) else "prompt_only"}
                for name in self.graphs
            },
        }
        return {"pipeline": pipeline}

    def notes(self) -> Iterator[str]:
        for end in self._unfed():
            yield f"Nothing feeds {end}, {self._input(end)}: give it in `tensors`, or add an edge."
        kv = self.io[self.decoder].get("kv_inputs", ())
        if any((self.graphs[self.decoder].inputs[name].shape or ())[3:] == (None,) for name in kv):
            yield "The graph leaves the head size open: set `model.attention.head_dim`."

    def _entry(self, name: str) -> dict[str, Any]:
        graph = self.graphs[name]
        modality = None if self._sees_tokens(name) else modality_by_inputs(graph.inputs)
        entry = {
            "filename": graph.path.relative_to(self.folder).as_posix(),
            "type": "decoder" if name == self.decoder else _TYPES[modality],
        }
        return entry | ({"io": self.io[name]} if self.io[name] else {})

    def _find_loop_ports(self) -> None:
        for end in self._unfed():
            name, port = owner(end), self._input(end)
            if port.dtype.kind == "i" and (key := _integer_role(_port_name(end), port)):
                if name == self.decoder or key == "token_input":
                    self.io[name].setdefault(key, _port_name(end))
        graph, io = self.graphs[self.decoder], self.io[self.decoder]
        others = [name for name in graph.outputs if name not in self.carried.values()]
        if others:
            io["logits_output"] = max(others, key=lambda name: "logits" in name)
        kv = {a: b for a, b in self.carried.items() if is_kv(a, graph.inputs[a])}
        if kv:
            io |= {"kv_inputs": list(kv), "kv_outputs": list(kv.values())}
        if state := [{"input": a, "output": b} for a, b in self.carried.items() if a not in kv]:
            io["state_pairs"] = state

    def _link(self, suits: Callable[[str, str], bool], *, once: bool = False) -> None:
        """Gives an edge to each input that just one output suits. With `once`, a free output."""
        outputs = [
            f"{name}.{port}"
            for name, graph in self.graphs.items()
            if name != self.decoder
            for port in graph.outputs
        ]
        for end in sorted(self._unfed(), key=lambda end: owner(end) != self.decoder):
            found = [
                source
                for source in outputs
                if owner(end) not in self._upstream(owner(source))
                and not (once and source in self.edges.values())
                and self._input(end).accepts(self._output(source))
                and suits(end, source)
            ]
            if len(found) == 1:
                self.edges[end] = found[0]

    def _unfed(self) -> list[str]:
        return [
            f"{name}.{port}"
            for name, graph in self.graphs.items()
            for port in graph.inputs
            if f"{name}.{port}" not in self.edges
            and port not in self.io[name].values()
            and not (name == self.decoder and port in self.carried)
        ]

    def _upstream(self, name: str) -> set[str]:
        """A component, and all that feed it."""
        feeders = {owner(source) for end, source in self.edges.items() if owner(end) == name}
        return {name}.union(*map(self._upstream, feeders))

    def _sees_tokens(self, name: str) -> bool:
        return name == self.decoder or any(
            "token_input" in self.io[n] for n in self._upstream(name)
        )

    def _input(self, endpoint: str) -> Port:
        return self.graphs[owner(endpoint)].inputs[_port_name(endpoint)]

    def _output(self, endpoint: str) -> Port:
        return self.graphs[owner(endpoint)].outputs[_port_name(endpoint)]


def _port_name(endpoint: str) -> str:
    return endpoint.partition(".")[2]


def _integer_role(name: str, port: Port) -> str | None:
    if not port.shape or port.shape[-1] is not None:
        return None
    if "mask" in name:
        return "attention_mask_input"
    if re.search("(^|_)pos", name):
        return "position_ids_input"
    return "token_input" if len(port.shape) == 2 else None


def _likeness_to_a_decoder(graph: Graph) -> tuple[bool, bool, bool]:
    carried = _carried(graph)
    has_logits = any("logits" in name for name in graph.outputs)
    return has_logits, any(is_kv(name, graph.inputs[name]) for name in carried), bool(carried)


def _carried(graph: Graph) -> dict[str, str]:
    """Inputs, with the outputs that replace them: by name, or else by shape and in order."""
    pairs: dict[str, str] = {}
    for name in graph.inputs:
        flipped = re.sub("(?<![a-z])in(put)?(?![a-z])", r"out\1", name)
        for guess in (present_name(name), flipped, f"new_{name}", f"next_{name}", f"{name}_out"):
            if guess in graph.outputs and graph.inputs[name].accepts(graph.outputs[guess]):
                pairs.setdefault(name, guess)
    for name, port in graph.inputs.items():
        shape = port.shape or (None, None)
        is_cache = len(shape) == 4 and shape[1] and shape[2] is None
        if name not in pairs and (is_cache or None not in shape[1:]):
            twins = (n for n, output in graph.outputs.items() if output == port)
            if twin := next((n for n in twins if n not in pairs.values()), None):
                pairs[name] = twin
    return pairs
