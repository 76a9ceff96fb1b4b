"""Writes docs/reference/commands.md and options.md from what `--help` shows."""

import inspect
from collections import defaultdict
from pathlib import Path
from typing import get_args

import typer

from greenroom.cli.main import app
from greenroom.pipeline.options import ComponentOptions

FOLDER = Path(__file__).parents[2] / "docs/reference"
NOTICE = "<!-- Written by `python tests/docs/write_reference.py`. Edit the help in the code. -->"

# The panels of `--help` that options.md has a section for, and how each begins.
SHARED = {
    "Engine": "How a model is run. These are also keywords of `load`, and keys of a config file.",
    "Media": "These are also keywords of `generate`.",
    "Answer": (
        "These are also keywords of `generate`, which takes a schema or a grammar itself, and not "
        "its file. Sampling follows the model's own generation config by default, or is greedy."
    ),
    "Speech": "These are also keywords of `transcribe`.",
    "Server": (
        "These are also keys of the config of `serve` or `build_app`, beside the engine's and "
        "`served_name`. That names one `model` or [several `models`](../guide/serving.md), and "
        "may plan for a number of `gpus` that have yet to join."
    ),
}
VALUES = {int: "N", float: "X", str: "TEXT", Path: "PATH"}

PROGRAM = typer.main.get_command(app)


def commands_page():
    yield from ("# Commands", NOTICE)
    yield (
        "`MODEL` is a Hugging Face name, or the folder of a checkpoint or a package. "
        "A flag shown with `...` may be repeated. " + paragraphs(PROGRAM.help)[-1]
    )
    shared = {flag.help for panel in SHARED for flag, _ in flags_of(panel)}
    for name, command in PROGRAM.commands.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        flags = [p for p in command.params if p not in arguments]
        panels = [panel for panel in SHARED if any(f.rich_help_panel == panel for f in flags)]
        own = [flag for flag in flags if flag.rich_help_panel not in SHARED]
        links = [f"[{panel.lower()}](options.md#{panel.lower()})" for panel in panels]
        links += [f"[`{f.opts[0]}`](options.md#engine)" for f in own if f.help in shared]
        yield f"## {name}"
        yield f"`{' '.join(['greenroom', name, *map(placeholder, arguments)])}`"
        yield " ".join(paragraphs(command.help)) + f" Options: {', '.join(links)}." * bool(links)
        items = [f"- `{a.metavar}`: {a.help}" for a in arguments if a.name != "model"]
        yield "\n".join(items + [item(flag) for flag in own if flag.help not in shared])


def options_page():
    yield from ("# Options", NOTICE)
    yield (
        "The flags that [commands](commands.md) share. In [Python](python.md) and in a config "
        "file, `--max-context` is `max_context`; a name that differs more is given in brackets."
    )
    for panel, opening in SHARED.items():
        flags = flags_of(panel)
        takers = list(dict.fromkeys(name for _, names in flags for name in names))
        yield from (f"## {panel}", opening)
        yield "\n".join(item(flag) + exceptions(names, takers) for flag, names in flags)

    fields = ComponentOptions.model_fields
    inherited = quoted(name for name, field in fields.items() if not field.description)
    yield "## Components"
    yield (
        "A config file can set one component apart, as in "
        f"`components: {{decoder: {{replicas: 2}}}}`. Each takes {inherited}, and these:"
    )
    yield "\n".join(f"- `{name}`: {f.description}" for name, f in fields.items() if f.description)
    yield from ("## Environment", PROGRAM.epilog.strip())


def flags_of(panel):
    """Each once, with the commands that have it."""
    flags, takers = {}, defaultdict(list)
    for name, command in PROGRAM.commands.items():
        for flag in command.params:
            if flag.rich_help_panel == panel:
                flags.setdefault(flag.name, flag)
                takers[flag.name].append(name)
    return [(flag, takers[name]) for name, flag in flags.items()]


def exceptions(takers, of_the_panel):
    others = [name for name in of_the_panel if name not in takers]
    if len(others) >= len(takers):
        return f" Only for {quoted(takers)}."
    return f" Not for {quoted(others)}." * bool(others)


def item(flag):
    spelling = "/".join(flag.opts + flag.secondary_opts)
    if not flag.is_flag:
        kind = flag.type_descriptor.annotation
        kind = get_args(kind)[0] if flag.multiple else kind
        spelling += f" {flag.metavar or VALUES.get(kind) or '|'.join(get_args(kind))}"
    is_renamed = flag.opts[0] != f"--{flag.name.replace('_', '-')}"
    keyword = f" (`{flag.name}`)" * (is_renamed and flag.rich_help_panel in SHARED)
    default = f" Default: {flag.default}." * bool(flag.default)
    return f"- `{spelling}{'...' * flag.multiple}`{keyword}: {flag.help}{default}"


def placeholder(argument):
    name = argument.metavar + "..." * (argument.nargs == -1)
    return name if argument.required else f"[{name}]"


def paragraphs(docstring):
    return [" ".join(part.split()) for part in inspect.cleandoc(docstring).split("\n\n")]


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


PAGES = {
    FOLDER / name: "\n\n".join(filter(None, blocks)) + "\n"
    for name, blocks in (("commands.md", commands_page()), ("options.md", options_page()))
}

if __name__ == "__main__":
    for path, text in PAGES.items():
        path.write_text(text)
