"""`greenroom serve`."""

from typing import Annotated, Any

from greenroom.cli.flags import ENGINE, Model, option, with_groups


@with_groups(engine=ENGINE)
def serve(
    model: Model,
    engine: dict[str, Any],
    host: Annotated[str | None, option("Where to listen. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, option("Default: 8000. 0 takes any that is free.")] = None,
    served_name: Annotated[str | None, option("The model's name, for clients.")] = None,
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
        int | None, option("Answer 429 past this many requests. Default and most: 512.")
    ] = None,
    drain_seconds: Annotated[
        float | None, option("How long answers may go on after SIGTERM. Default: 30.")
    ] = None,
) -> None:
    """Answer OpenAI's API over HTTP."""
    given = {name: value for name, value in locals().items() if name != "engine"}

    from greenroom.serve.config import ServiceConfig
    from greenroom.serve.server import run

    run(ServiceConfig.resolve(**given, **engine))
