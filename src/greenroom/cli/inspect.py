"""`greenroom inspect`."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer

from greenroom.cli.display import printable
from greenroom.cli.flags import Model, option, with_groups
from greenroom.cli.groups import ENGINE
from greenroom.pipeline.errors import ModelError

if TYPE_CHECKING:
    from greenroom.pipeline.options import EngineOptions
    from greenroom.pipeline.package.spec import Component, PipelineSpec

_MOST_PULLED_BYTES = 4 << 30
_ON_ORT = "\nIts decoder runs on ort, in one piece, with its weights as its files have them."


@with_groups(engine={name: flag for name, flag in ENGINE.items() if name != "draft"})
def inspect(
    model: Model,
    draft: Annotated[
        bool, typer.Option("--draft", help="Write a first manifest for a folder of graphs.")
    ] = False,
    cards: Annotated[
        str | None, option("Show only how it would fit GPUs of these GB: `4x24` or `24,48`.")
    ] = None,
    *,
    engine: dict[str, Any],
) -> None:
    """Show the memory that a model needs, its components, and what would run each here."""
    from greenroom.cli.memory import Layout, fitting_of, memory_report, parse_cards
    from greenroom.kernels.cuda.probe import card_sizes
    from greenroom.opening import open_package
    from greenroom.pipeline.options import EngineOptions
    from greenroom.pipeline.package.layouts.draft import write_draft

    if draft:
        print(write_draft(Path(model)))
        return
    options = EngineOptions.resolve(**engine)
    here = [] if options.device == "cpu" else card_sizes()
    sizes = here if cards is None else parse_cards(cards)
    if _report_from_config(model, options, sizes, is_enough=cards is not None):
        return
    spec = open_package(model, options)
    print(f"{spec.folder}\ncontext of {spec.context} tokens, vocabulary of {spec.vocab_size}")
    for adapter in spec.adapters:
        print(printable(f"adapter {adapter.name or '(the default)'}: {adapter.folder}"))
    if fitting := fitting_of(spec, options):
        print(*memory_report(fitting, sizes), sep="\n", flush=True)
    elif cards is not None:
        print(_ON_ORT)
    if cards is None:
        stages = Layout(fitting, sizes).stages if fitting and sizes[1:] else 1
        _report_components(spec, options, stages)


def _report_from_config(
    model: str, options: "EngineOptions", cards: Sequence[int], *, is_enough: bool
) -> bool:
    """False where there is a package to look at, or one is quickly made."""
    from greenroom.cli.memory import fitting_of, memory_report
    from greenroom.pipeline.convert.sketch import precisions_of_codes, sketch
    from greenroom.pipeline.store.store import holds_weights, unconverted

    if options.variant or not (checkpoint := unconverted(model, options.revision)):
        return False
    with TemporaryDirectory() as folder:
        spec = sketch(checkpoint, Path(folder), model)
        is_small = sum(path.stat().st_size for path in spec.files) < _MOST_PULLED_BYTES
        is_bare = Path(model).expanduser().is_dir() and not holds_weights(checkpoint)
        if is_small and not (is_enough or is_bare):
            return False
        print(f"{printable(model)}, from its config alone")
        print(f"context of {spec.context} tokens, vocabulary of {spec.vocab_size}")
        if of_codes := precisions_of_codes(checkpoint):
            print(f"it comes quantised, and loads to about the size of {of_codes[0]}")
        if fitting := fitting_of(spec, options, of_codes):
            print(*memory_report(fitting, cards), sep="\n", flush=True)
        else:
            print(_ON_ORT)
    if not is_enough:
        print("\nIts components are shown too once `greenroom pull` has converted it.")
    return True


def _report_components(spec: "PipelineSpec", options: "EngineOptions", stages: int) -> None:
    """`stages` counts the GPUs that the decoder needs. This process could load it on only one."""
    failures = []
    for component in spec.order:
        try:
            if component is spec.decoder and stages > 1:
                placement = [f"back end  native, in {stages} stages (not loaded here)"]
            else:
                placement = _placement(spec, component, options)
        except ModelError as error:
            placement = ["back end  none"]
            failures.append(error)
        when = "every step" if component.every_step else "prompt only"
        when += f", with {component.modality}" if component.modality else ""
        print(f"\n{component.name} ({component.path.name}; {when})")
        for line in (*placement, *_ports(spec, component)):
            print(f"  {printable(line)}")
    if spec.edges:
        print("\nedges")
    for destination, source in spec.edges.items():
        print(f"  {printable(source)} -> {printable(destination)}")
    if failures:
        raise failures[0]


def _placement(spec: "PipelineSpec", component: "Component", options: "EngineOptions") -> list[str]:
    from greenroom.pipeline.backends.select import open_decoder, open_session

    notes = []
    if component is spec.decoder:
        opened = open_decoder(spec, options)
        decoder = opened.component
        engine, declined = decoder.engine, opened.declined
        notes.append(
            f"steps     eager: {decoder.why_eager}" if decoder.why_eager else "steps     captured"
        )
        notes.append(f"KV pool   {decoder.page_count} pages")
    else:
        session = open_session(spec, component, options)
        engine, declined = session.component.engine, session.declined
    reason = [f"declined  {declined}"] if declined else []
    reason += [f"kernel    {fallback}" for fallback in engine.fallbacks]
    return [f"back end  {engine.backend} on {engine.device} ({engine.detail})", *reason, *notes]


def _ports(spec: "PipelineSpec", component: "Component") -> list[str]:
    kv = spec.io.kv if component is spec.decoder else {}
    lines = [
        f"in        {name} {port}" for name, port in component.inputs.items() if name not in kv
    ]
    lines += [
        f"out       {n} {port}" for n, port in component.outputs.items() if n not in kv.values()
    ]
    return lines + [f"KV        {len(kv)} past and present pairs"] * bool(kv)
