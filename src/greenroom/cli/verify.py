"""`greenroom verify`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from greenroom.cli.flags import Model, with_groups
from greenroom.cli.groups import ENGINE
from greenroom.cli.inputs import read_tensors
from greenroom.pipeline.errors import InputError

if TYPE_CHECKING:
    from greenroom.pipeline.options import EngineOptions
    from greenroom.pipeline.package.spec import PipelineSpec

_PROMPT_TOKENS = 24
_MEDIA = ("images", "videos", "audio")

Case = dict[str, Any]


@with_groups(engine=ENGINE)
def verify(
    model: Model,
    expected: Annotated[
        Path | None, typer.Option(help="A JSON file of cases, with the tokens that each must give.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, max=512, help="Tokens to compare.")] = 32,
    *,
    engine: dict[str, Any],
) -> None:
    """Run the chosen back end beside plain ONNX Runtime. Exits 1 on a mismatch."""
    from greenroom.opening import open_package
    from greenroom.pipeline.options import EngineOptions
    from greenroom.pipeline.package import checksums
    from greenroom.pipeline.prompt.builder import PromptBuilder
    from greenroom.pipeline.request import build_request
    from greenroom.pipeline.store.store import distrust_packed_weights
    from greenroom.pipeline.verify.compare import compare

    options = EngineOptions.resolve(**engine)
    spec = open_package(model, options)
    if spec.adapters:
        raise InputError("plain ONNX Runtime applies no adapters, so verify their base alone")
    checksums.check(spec.folder, afresh=True)
    distrust_packed_weights(spec)
    cases = _read_cases(expected) if expected else []
    question = _question(cases[0], expected.parent) if expected else _any_question(spec)
    request = build_request(spec, PromptBuilder(spec), question.pop("prompt", None), question)
    result = compare(spec, options, request.prompt, steps)

    changed = {None: "nothing was captured", False: "no", True: "yes"}[result.capture_changed]
    ran = result.engine
    print(f"back end         {ran.backend} on {ran.device} ({ran.detail})")
    print(f"top-1 agreement  {result.agreements} of {result.steps}")
    print(f"KL divergence    {result.mean_kl:.1e} on average, {result.max_kl:.1e} at most")
    print(f"captured_steps   {result.captured_steps}")
    print(f"capture changed  {changed}", flush=True)
    problems = result.problems + (_check(spec, options, cases, expected.parent) if expected else [])
    print("\n".join(f"MISMATCH: {problem}" for problem in problems) or "OK")
    raise typer.Exit(1 if problems else 0)


def _any_question(spec: "PipelineSpec") -> Case:
    """Ordinary token ids, and noise for whatever else the decoder cannot do without."""
    import numpy as np

    from greenroom.pipeline.package.spec import owner

    rng = np.random.default_rng(0)
    ordinary = np.setdiff1d(np.arange(spec.vocab_size), list(spec.placeholders.values()))
    ids = rng.choice(ordinary, min(_PROMPT_TOKENS, spec.context // 2)).tolist()
    sources = [c for c in spec.order if not c.every_step and c.name not in map(owner, spec.edges)]
    ports = {c.endpoint(p): c.inputs[p] for c in sources for p in spec.data_inputs(c)}
    tensors = {
        name: rng.random([size or 1 for size in port.shape or ()]).astype(port.dtype)
        for name, port in (ports.items() if spec.held_inputs else ())
    }
    return {"input_ids": ids, "tensors": tensors}


def _read_cases(path: Path) -> list[Case]:
    from greenroom.pipeline.files import read_mapping

    content = read_mapping(path, InputError)
    cases = content.get("cases", [content])
    if not (isinstance(cases, list) and cases and all(map(_is_case, cases))):
        raise InputError(
            f"{path} needs `cases` with a `prompt` or `input_ids`, and lists of `tokens` and media"
        )
    return cases


def _is_case(case: object) -> bool:
    if not isinstance(case, dict) or not {"prompt", "input_ids"} & case.keys():
        return False
    lists = (case.get(key) or [] for key in ("tokens", *_MEDIA))
    return bool(case.get("tokens")) and all(isinstance(value, list) for value in lists)


def _question(case: Case, folder: Path) -> Case:
    """A case's files lie beside the file of cases."""
    if "prompt" in case:
        media = {kind: [folder / str(f) for f in case.get(kind) or ()] for kind in _MEDIA}
        return {
            "prompt": case["prompt"],
            "detail": case.get("detail"),
            "fps": case.get("fps"),
            **media,
        }
    tensors = read_tensors(folder / str(case["tensors"])) if "tensors" in case else None
    return {"input_ids": case["input_ids"], "tensors": tensors}


def _check(
    spec: "PipelineSpec", options: "EngineOptions", cases: list[Case], folder: Path
) -> list[str]:
    from greenroom.pipe import Pipeline

    greedy: Case = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True}
    problems = []
    with Pipeline(spec, options) as pipe:
        for number, case in enumerate(cases, 1):
            wanted = case["tokens"]
            found = pipe.generate(
                **_question(case, folder), **greedy, max_tokens=len(wanted)
            ).tokens
            if found != wanted:
                problems.append(f"case {case.get('name', number)!r} gives {found}, not {wanted}")
    print(f"expected tokens  {len(cases) - len(problems)} of {len(cases)} cases")
    return problems
