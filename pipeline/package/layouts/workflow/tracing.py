"""What each value of a workflow means, in the terms of our own loop.

The policy graphs that keep the mask, count positions, sample and stop are never run: our loop does
their jobs. So each must be one whose job we know, which its graph's name tells.
"""

from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.files import file_within
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.layouts.workflow import schema

SAMPLERS = ("seeded_categorical_sampler", "greedy_sampler")
_BOOKKEEPING = (
    "eos_termination",
    "selective_integer_add",
    "integer_add",
    "integer_row_broadcast",
    "boolean_not",
)
# Their results are zeros, or where our loop starts from anyway.
_STARTS = ("decoder_state_initializer", "empty_features", "empty_batched_features")
# Each hands on one of its inputs.
_RELAYS = {
    "last_token_logits": "logits",
    "token_to_slot": "token",
    "model_token_cast": "token",
    "token_state_update": "update",
    "termination_batch_initializer": "input_eos_ids",
}
_STEPPER = "decoder_step_update"
_POLICIES = {*SAMPLERS, *_BOOKKEEPING, *_STARTS, *_RELAYS, _STEPPER}
_PREPROCESSORS = {"onnx-genai.image-preprocess": "image", "onnx-genai.audio-preprocess": "audio"}


class Own(Enum):
    """What our loop supplies, by its key in a manifest's `io`."""

    TOKENS = "token_input"
    MASK = "attention_mask_input"
    POSITIONS = "position_ids_input"


_STEPPED = {"next_attention_mask": Own.MASK, "next_position_ids": Own.POSITIONS}


class Output(NamedTuple):
    component: str
    port: str


class Given(NamedTuple):
    """A workflow's input, or the modality of what its preprocessor makes of one."""

    name: str


Meaning = Own | Output | Given


class Trace:
    def __init__(self, folder: Path, workflow: schema.Workflow) -> None:
        self._workflow = workflow
        self._merged: dict[str, list[str]] = {}  # a value that is any of some others
        self.emitted: list[str] = []
        self.calls: list[schema.Invoke] = []
        self.in_loop: set[str] = set()  # components
        loops = [step for step in _flat(workflow.steps) if isinstance(step, schema.Loop)]
        if len(loops) != 1:
            raise ModelError(f"a workflow must have one loop of tokens, not {len(loops)} loops")
        self._walk(workflow.steps, is_in_loop=False, outer=None)

        self.graphs: dict[str, Graph] = {}
        self._modalities: dict[str, str] = {}
        for name in dict.fromkeys(call.component for call in self.calls):
            self._open(folder, name)
        self._makers = {v: (c, port) for c in self.calls for port, v in c.outputs.items()}

    def policy(self, component: str) -> str | None:
        """The job that it does, if it is a policy that we know."""
        graph = self.graphs.get(component)
        return graph.model.graph.name if graph and graph.model.graph.name in _POLICIES else None

    def calls_of(self, *policies: str) -> list[schema.Invoke]:
        return [call for call in self.calls if self.policy(call.component) in policies]

    def meanings(self, *values: str) -> set[Meaning]:
        found: set[Meaning] = set()
        waiting, seen = list(values), set(values)
        while waiting:
            for step in self._behind(waiting.pop()):
                if not isinstance(step, str):
                    found.add(step)
                elif step not in seen:
                    seen.add(step)
                    waiting.append(step)
        return found

    def _behind(self, value: str) -> Iterable[Meaning | str]:
        """Its meaning, or the values whose meaning it has."""
        if value in self._merged:
            return self._merged[value]
        if value not in self._makers:
            given = self._workflow.inputs.get(value)
            return [Own.TOKENS if given and given.role == "prompt_tokens" else Given(value)]
        call, port = self._makers[value]
        policy = self.policy(call.component)
        if policy in _STARTS:
            return []
        if policy and _RELAYS.get(policy) in call.inputs:
            return [call.inputs[_RELAYS[policy]]]
        if policy in SAMPLERS and port == "token":
            return [Own.TOKENS]
        if policy == _STEPPER and port in _STEPPED:
            return [_STEPPED[port]]
        modality = self._modalities.get(call.component)
        return [Given(modality) if modality else Output(call.component, port)]

    def _walk(self, steps: list[schema.Step], *, is_in_loop: bool, outer: str | None) -> None:
        for step in _flat(steps):
            match step:
                case schema.Invoke():
                    self.calls.append(step)
                    self.in_loop.update([step.component] if is_in_loop else ())
                case schema.Emit():
                    self.emitted.append(step.value)
                case schema.Loop() if outer:
                    raise ModelError(f"a loop within a {outer} is not supported")
                case schema.Loop():
                    self._carry(step.carried)
                    self._walk(step.setup, is_in_loop=False, outer="loop")
                    self._walk(step.steps, is_in_loop=True, outer="loop")
                case schema.Branch():
                    self._merge(step)
                    cases = [*step.cases.values(), *filter(None, [step.default])]
                    self._walk(cases, is_in_loop=is_in_loop, outer="branch")

    def _carry(self, carried: list[schema.Carry]) -> None:
        for carry in carried:
            if (cell := self._workflow.state.get(carry.cell)) is None:
                raise ModelError(f"the loop carries {carry.cell!r}, which is not in `state`")
            self._merged[carry.cell] = [carry.initial or cell.initializer, carry.next]

    def _merge(self, branch: schema.Branch) -> None:
        """Our driver skips an encoder whose input is absent, and takes no other branch."""
        if all(branch.predicate != each.present_as for each in self._workflow.inputs.values()):
            raise ModelError(f"the branch on {branch.predicate!r} is not supported")
        for value, merge in branch.outputs.items():
            self._merged[value] = [*merge.cases.values(), *filter(None, [merge.default])]

    def _open(self, folder: Path, name: str) -> None:
        if (component := self._workflow.components.get(name)) is None:
            raise ModelError(f"a step invokes {name!r}, which is not in `components`")
        if component.kind == "adapter" and component.abi in _PREPROCESSORS:
            self._modalities[name] = _PREPROCESSORS[component.abi]
        elif component.kind == "onnx" and component.artifact:
            self.graphs[name] = graph = Graph(file_within(folder, component.artifact))
            if "policies" in Path(component.artifact).parts and not self.policy(name):
                raise unknown_policy(name, graph)
        else:
            raise ModelError(
                f"{name} is {component.abi or component.kind!r}, which is not supported"
            )


def unknown_policy(component: str, graph: Graph) -> ModelError:
    return ModelError(f"the policy {component} ({graph.model.graph.name!r}) is not supported")


def _flat(steps: list[schema.Step]) -> Iterator[schema.Step]:
    for step in steps:
        yield from _flat(step.steps) if isinstance(step, schema.Sequence) else [step]
