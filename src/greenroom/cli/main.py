"""The `greenroom` command. Commands import what they need as they run, so `--help` is instant."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from greenroom.cli import (
    batch,
    bench,
    chat,
    doctor,
    inspect,
    pull,
    run,
    serve,
    store,
    transcribe,
    verify,
)
from greenroom.cli.display import print_problem
from greenroom.pipeline.errors import (
    PARALLELISM_ELSEWHERE,
    USE_STAGES,
    GreenroomError,
    InputError,
    ModelError,
)

_ENVIRONMENT = """\
- `GREENROOM_HOME`: Where packages are kept. Default: `greenroom` in `XDG_CACHE_HOME` or `~/.cache`.
- `GREENROOM_API_KEY`: The server's key. Unlike a flag, other users cannot read it.
- `GREENROOM_CPU_KERNELS`: Force one of the builds that `greenroom doctor` lists.
- `HF_TOKEN`: For gated models. Hugging Face's other variables apply too.
- `RAY_AUTH_TOKEN`: The token of a cluster that you join or submit to.
"""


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
    rich_markup_mode="markdown",
    epilog=_ENVIRONMENT,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run,
    "chat": chat.chat,
    "transcribe": transcribe.transcribe,
    "serve": serve.serve,
    "batch": batch.batch,
    "pull": pull.pull,
    "list": store.list_models,
    "rm": store.rm,
    "inspect": inspect.inspect,
    "verify": verify.verify,
    "bench": bench.bench,
    "doctor": doctor.doctor,
}
for name, command in _COMMANDS.items():
    app.command(name, cls=_Command)(command)


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Run generative models that are made of several ONNX graphs.

    A mistake in the input or the model is one line and exit code 2. Any other failure exits 1.
    """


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
