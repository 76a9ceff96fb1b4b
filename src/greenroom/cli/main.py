"""The `greenroom` command. Commands import what they need as they run, so `--help` is instant."""

import gc
import logging
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

import typer

from greenroom.cli.display import print_problem
from greenroom.pipeline.errors import (
    PARALLELISM_ELSEWHERE,
    USE_STAGES,
    GreenroomError,
    InputError,
    ModelError,
)

app = typer.Typer(
    help="Run generative models that are made of several ONNX graphs.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
_COMMANDS = "run chat transcribe serve batch pull inspect verify bench doctor"
for name in _COMMANDS.split():
    app.command()(getattr(import_module(f"{__package__}.{name}"), name))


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
