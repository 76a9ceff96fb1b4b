"""The `greenroom` command. Commands import what they need as they run, so `--help` is instant."""

import logging
import os
import signal
import sys
from typing import NoReturn

import typer

from greenroom.cli import chat, doctor, inspect, pull, run
from greenroom.pipeline.errors import GreenroomError, InputError, ModelError

app = typer.Typer(
    help="Run generative models that are made of several ONNX graphs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (run.run, chat.chat, pull.pull, inspect.inspect, doctor.doctor):
    app.command()(command)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("greenroom: %(message)s"))
    logging.getLogger("greenroom").addHandler(handler)
    signal.signal(
        signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM)
    )  # leave by way of `with`
    try:
        app(prog_name="greenroom")
    except GreenroomError as error:
        _fail(error)


def _fail(error: GreenroomError) -> NoReturn:
    line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(error))
    print(f"greenroom: {line}", file=sys.stderr)
    sys.exit(2 if isinstance(error, InputError | ModelError) else 1)
