"""`greenroom serve`."""

from itertools import zip_longest
from typing import Annotated, Any

import typer

from greenroom.cli.flags import Flag, Group, option, with_groups
from greenroom.cli.groups import ENGINE
from greenroom.pipeline.errors import InputError

_MODELS = "Hugging Face names or folders. Default: those of `--config`."
_SERVER: Group = {
    "host": Flag(str, "Default: 127.0.0.1. Beyond loopback it needs a key or `--allow-anyone`."),
    "port": Flag(int, "Default: 8000. 0 takes any that is free."),
    "api_key": Flag(str, "Refuse requests without it. Prefer `GREENROOM_API_KEY`."),
    "allow_anyone": Flag(bool, "Answer other machines without a key."),
    "media_hosts": Flag(list[str], "Fetch media from this host.", "--media-host"),
    "allowed_origins": Flag(list[str], "Let this site's pages call.", "--allow-origin"),
    "share_cache": Flag(bool, "Let clients share the caches, and so test guesses at prompts."),
    "page": Flag(bool, "Offer a chat page at `/`. Default: on.", "--page/--no-page"),
    "max_queue": Flag(int, "Answer 429 past so many requests to a model. Default and most: 512."),
    "drain_seconds": Flag(float, "How long answers may go on after a signal. Default: 30."),
}


@with_groups(server=_SERVER, engine=ENGINE)
def serve(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL", help=_MODELS, show_default=False)
    ] = None,
    served_name: Annotated[
        list[str] | None, option("What clients call each model. Default: its own name.")
    ] = None,
    *,
    server: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Answer OpenAI's and Anthropic's APIs over HTTP, for one model or several."""
    from greenroom.serve.config import ServiceConfig
    from greenroom.serve.server import run

    run(ServiceConfig.resolve(**_named(models or [], served_name or []), **server, **engine))


def _named(models: list[str], names: list[str]) -> dict[str, Any]:
    if len(models) <= 1 and len(names) <= 1:
        model, name = (next(iter(given), None) for given in (models, names))
        return {"model": model, "models": None, "served_name": name}
    if names and len(names) != len(models):
        raise InputError("give one --served-name for each MODEL, in their order, or none")
    entries = [{"model": model, "served_name": name} for model, name in zip_longest(models, names)]
    return {"models": entries, "served_name": None}
