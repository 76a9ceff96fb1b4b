"""`greenroom serve`."""

from itertools import zip_longest
from typing import Annotated, Any

import typer

from greenroom.cli.flags import ENGINE, option, with_groups
from greenroom.pipeline.errors import InputError

_MODELS = "Hugging Face names or folders. Default: those of --config."


@with_groups(engine=ENGINE)
def serve(
    engine: dict[str, Any],
    models: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL", help=_MODELS, show_default=False)
    ] = None,
    host: Annotated[str | None, option("Where to listen. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, option("Default: 8000. 0 takes any that is free.")] = None,
    served_name: Annotated[
        list[str] | None, option("What clients call it. Repeat it for each MODEL.")
    ] = None,
    api_key: Annotated[
        str | None, option("Refuse requests without it. Default: $GREENROOM_API_KEY.")
    ] = None,
    allow_anyone: Annotated[
        bool | None, option("Answer other machines without a key.", "--allow-anyone")
    ] = None,
    media_hosts: Annotated[
        list[str] | None, option("Fetch media from this host. May be repeated.", "--media-host")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, option("Let this site's pages call. May be repeated.", "--allow-origin")
    ] = None,
    share_cache: Annotated[
        bool | None,
        option(
            "Let all clients share the caches, and so test guesses at prompts.", "--share-cache"
        ),
    ] = None,
    page: Annotated[bool | None, option("Offer a chat page at /.", "--page/--no-page")] = None,
    max_queue: Annotated[
        int | None, option("Answer 429 past this many requests to a model. Default and most: 512.")
    ] = None,
    drain_seconds: Annotated[
        float | None, option("How long answers may go on after SIGTERM. Default: 30.")
    ] = None,
) -> None:
    """Answer OpenAI's API over HTTP, for one model or several."""
    given = {name: value for name, value in locals().items() if name != "engine"}
    given |= _named(models or [], served_name or [])

    from greenroom.serve.config import ServiceConfig
    from greenroom.serve.server import run

    run(ServiceConfig.resolve(**given, **engine))


def _named(models: list[str], names: list[str]) -> dict[str, Any]:
    if len(models) <= 1 and len(names) <= 1:
        model, name = (next(iter(given), None) for given in (models, names))
        return {"model": model, "models": None, "served_name": name}
    if names and len(names) != len(models):
        raise InputError("give one --served-name for each MODEL, in their order, or none")
    entries = [{"model": model, "served_name": name} for model, name in zip_longest(models, names)]
    return {"models": entries, "served_name": None}
