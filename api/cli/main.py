"""The `greenroom` command. Commands import what they need as they run, so `--help` is instant."""

import logging
import os
import signal
import sys
from typing import NoReturn

import typer

from greenroom.cli import chat, doctor, inspect, pull, run, transcribe, verify
from greenroom.pipeline.errors import GreenroomError, InputError, ModelError

app = typer.Typer(
    help="Run generative models that are made of several ONNX graphs.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(run.run)
app.command()(chat.chat)
app.command()(transcribe.transcribe)
app.command()(pull.pull)
app.command()(inspect.inspect)
app.command()(verify.verify)
app.command()(doctor.doctor)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("greenroom: %(message)s"))
    logging.getLogger("greenroom").addHandler(handler)
    signal.signal(
        signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM)
    )  # leave by way of `with`
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="greenroom", standalone_mode=False) or 0)
    except typer.TyperException as error:
        _fail(error.format_message(), 2)
    except GreenroomError as error:
        _fail(str(error), 2 if isinstance(error, InputError | ModelError) else 1)


def _fail(message: str, exit_code: int) -> NoReturn:
    line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
    print(f"greenroom: {line}", file=sys.stderr)
    sys.exit(exit_code)
