"""The `greenroom` command. Commands import what they need as they run, so `--help` is instant."""

import gc
import logging
import os
import signal
import sys
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from greenroom.cli import store
from greenroom.cli.display import print_problem
from greenroom.pipeline.errors import (
    PARALLELISM_ELSEWHERE,
    USE_STAGES,
    GreenroomError,
    InputError,
    ModelError,
)


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_switches(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_switches(super().get_params(ctx))


def _with_bare_switches(parameters: list[Any]) -> list[Any]:
    """Typer would show `<bool>` after each, as if it took a value."""
    for parameter in parameters:
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""
    return parameters


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"greenroom {version('greenroom')}")
        raise typer.Exit


app = typer.Typer(
    cls=_Group,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS = "run chat transcribe serve batch pull inspect verify bench doctor"
for name in _COMMANDS.split():
    app.command(cls=_Command)(getattr(import_module(f"{__package__}.{name}"), name))
app.command("list", cls=_Command)(store.list_models)
app.command(cls=_Command)(store.rm)


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Run generative models that are made of several ONNX graphs."""


def main() -> None:
    gc.set_threshold(20_000)  # at the default, collections are a tenth of the time to start
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("greenroom: %(message)s"))
    logging.getLogger("greenroom").addHandler(handler)
    for ending in (signal.SIGTERM, signal.SIGHUP):  # leave by way of each `with` block
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="greenroom", standalone_mode=False) or 0)
    except typer.TyperException as error:
        flag = getattr(error, "option_name", "")
        if flag.lstrip("-").replace("-", "_") in PARALLELISM_ELSEWHERE:
            _fail(f"there is no {flag}: {USE_STAGES}", 2)
        _fail(error.format_message(), 2)
    except GreenroomError as error:
        _fail(str(error), 2 if isinstance(error, InputError | ModelError) else 1)
    except OSError as error:  # such as a full disk behind standard output
        _fail(str(error), 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _fail(message: str, exit_code: int) -> NoReturn:
    print_problem(message)
    sys.exit(exit_code)
