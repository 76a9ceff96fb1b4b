"""From a workflow of one loop to the manifest that says the same by models and edges."""

from pathlib import Path
from typing import Any

from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.package.layouts.workflow import schema
from greenroom.pipeline.package.layouts.workflow.tracing import (
    SAMPLERS,
    Given,
    Meaning,
    Output,
    Own,
    Trace,
    unknown_policy,
)

_TYPES = {"image": "vision_encoder", "audio": "audio_encoder"}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def translated(folder: Path, content: dict[str, Any]) -> dict[str, Any]:
    return _Translation(folder, schema.Manifest.model_validate(content)).manifest()


class _Translation:
    def __init__(self, folder: Path, manifest: schema.Manifest) -> None:
        self._manifest, self._workflow = manifest, manifest.workflow
        self._trace = trace = Trace(folder, manifest.workflow)
        models = [name for name in trace.graphs if not trace.policy(name)]
        if len(samplers := trace.calls_of(*SAMPLERS)) != 1:
            listed = f"{len(samplers)} known samplers beside {', '.join(models)}"
            raise ModelError(f"a workflow must sample tokens once, but it has {listed}")
        self._sampler = samplers[0]
        match [*trace.meanings(self._sampler.inputs.get("logits", ""))]:
            case [Output() as logits] if logits.component in models:
                self._decoder, self._logits = logits
            case _:
                raise ModelError(f"{self._sampler.component} does not read one decoder's logits")

        self._fed = {name: self._inputs_of(name) for name in models}
        sources = {
            m.component for fed in self._fed.values() for m in fed.values() if type(m) is Output
        }
        for name in models:
            if name != self._decoder and name not in sources:
                raise unknown_policy(name, trace.graphs[name])
        if trace.meanings(*trace.emitted) != {Own.TOKENS}:
            raise ModelError("a workflow must emit its tokens, and nothing else")

    def manifest(self) -> dict[str, Any]:
        edges = [
            {"from": ".".join(source), "to": f"{name}.{port}"}
            for name, fed in self._fed.items()
            for port, source in fed.items()
            if isinstance(source, Output) and source.component != name
        ]
        in_loop = self._trace.in_loop
        pipeline = {
            "models": {name: self._entry(name) for name in self._fed},
            "dataflow": edges,
            "strategy": {"kind": "autoregressive", "decoder": self._decoder},
            "phases": {name: {"run_on": "every_step"} for name in self._fed if name in in_loop},
        }
        limits = self._defaults(*(cell.limit for cell in self._workflow.state.values()))
        ends = (call.inputs.get("eos_ids") for call in self._trace.calls_of("eos_termination"))
        return {
            "model": {"max_sequence_length": next(iter(limits), None)} | self._manifest.model,
            "pipeline": pipeline,
            "tokens": {"eos_token_id": next(iter(self._defaults(*ends)), None)},
            "generation": self._manifest.defaults or self._sampling(),
        }

    def _inputs_of(self, component: str) -> dict[str, Meaning]:
        """Each must mean the same for the prompt and for every token."""
        calls = [call.inputs for call in self._trace.calls if call.component == component]
        fed = {}
        for port in dict.fromkeys(port for inputs in calls for port in inputs):
            values = [inputs[port] for inputs in calls if port in inputs]
            match [*self._trace.meanings(*values)]:
                case [Output(source)] if self._trace.policy(source):
                    raise ModelError(f"{component}.{port} reads {source}, which is not supported")
                case [meaning]:
                    fed[port] = meaning
                case _:
                    spelled = " and ".join(dict.fromkeys(values))
                    raise ModelError(f"{component}.{port} gets {spelled}, which is not supported")
        return fed

    def _entry(self, name: str) -> dict[str, Any]:
        io: dict[str, Any] = {"kv_inputs": [], "kv_outputs": [], "state_pairs": []}
        graph = self._trace.graphs[name]
        for port, meaning in self._fed[name].items():
            if isinstance(meaning, Own):
                if meaning.value in io or (meaning is not Own.TOKENS and name != self._decoder):
                    raise ModelError(f"{name}.{port} as a {meaning.value} is not supported")
                io[meaning.value] = port
            elif isinstance(meaning, Output) and meaning.component == name:
                shape = graph.inputs[port].shape if port in graph.inputs else None
                if shape and len(shape) == 4 and shape[2] is None:
                    io["kv_inputs"].append(port)
                    io["kv_outputs"].append(meaning.port)
                else:
                    io["state_pairs"].append({"input": port, "output": meaning.port})
        if name == self._decoder:
            io["logits_output"] = self._logits
        filename = self._workflow.components[name].artifact
        return {"filename": filename, "type": self._type(name), "io": io}

    def _type(self, name: str) -> str:
        """An encoder's features are dropped after the prompt, if they only fill placeholders."""
        for reader in self._fed.keys() & self._trace.in_loop - {self._decoder}:
            reads = any(
                type(m) is Output and m.component == name for m in self._fed[reader].values()
            )
            if reads and not self._trace.graphs[reader].nodes("Equal"):
                return ""
        given = (m.name for m in self._fed[name].values() if isinstance(m, Given))
        return next(filter(None, map(_TYPES.get, given)), name)

    def _sampling(self) -> dict[str, Any]:
        ports = self._sampler.inputs
        stated = {name: value for name in _SAMPLING for value in self._defaults(ports.get(name))}
        return {"do_sample": True, "top_k": 0} | stated if stated else {}

    def _defaults(self, *values: str | None) -> list[Any]:
        """Those of the workflow's inputs that these values are."""
        meanings = self._trace.meanings(*filter(None, values))
        inputs = (each for name, each in self._workflow.inputs.items() if Given(name) in meanings)
        return [each.default for each in inputs if each.default is not None]
