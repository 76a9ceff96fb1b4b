"""The web page's files, from the package."""

from importlib import resources
from pathlib import PurePath

from fastapi import FastAPI, Response
from starlette.exceptions import HTTPException

_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}
# The page parses no text as HTML and loads nothing that an answer names. These guard it twice.
_HEADERS = {
    "cache-control": "no-cache",
    "content-security-policy": "default-src 'self'; img-src 'self' blob:; media-src blob:; "
    "object-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "referrer-policy": "same-origin",
    "x-dns-prefetch-control": "off",  # or a link would tell its host that it was shown
}


def add_page(app: FastAPI) -> None:
    page = resources.files("greenroom.serve.http") / "page"
    files = {
        prefix + file.name: file.read_bytes()
        for prefix, folder in {"": page, "vendor/": page / "vendor"}.items()
        for file in folder.iterdir()
        if file.is_file()
    }

    @app.api_route("/page/{name:path}", methods=["GET", "HEAD"], include_in_schema=False)
    async def page_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], headers=_HEADERS, media_type=_TYPES.get(PurePath(name).suffix))

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def index() -> Response:
        return await page_file("index.html")
