"""Reading a request's body: JSON, or a form with a file."""

import codecs
import re
from collections.abc import Collection

from pydantic_core import from_json
from starlette.datastructures import UploadFile
from starlette.requests import Request

from greenroom.pipeline.errors import one_line
from greenroom.protocols.openai.errors import ApiError, Json

# A value takes a few bytes in a body and a hundred in memory, and parsing holds up every stream.
MAX_JSON_MARKS = 1_000_000
MAX_HALF_CHARACTERS = 100_000
_MAX_FIELDS = 64

# The escape of a surrogate that lacks its partner, as where JavaScript has cut a string.
_HIGH, _LOW = rb"[dD][89abAB][0-9a-fA-F]{2}", rb"[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_CHARACTER = re.compile(rb"\\u(?:%b(?!\\u%b)|%b(?<!\\u%b.{6}))" % (_HIGH, _LOW, _LOW, _HIGH))


async def read_json(request: Request) -> object:
    """Whatever its declared type, as `curl -d` calls it a form."""
    body = bytearray()
    async for part in request.stream():
        body += part
    if len(body) > MAX_JSON_MARKS and sum(map(body.count, b",[{")) > MAX_JSON_MARKS:
        message = f"the body has more than the limit of {MAX_JSON_MARKS:,} commas and brackets"
        raise ApiError(413, message, code="request_too_large")
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    try:
        return _parsed(body)
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {one_line(error)}") from None


def _parsed(body: bytearray) -> object:
    try:
        return from_json(body, allow_inf_nan=False)
    except ValueError:
        if not _replace_half_characters(body):
            raise
    return from_json(body, allow_inf_nan=False)


def _replace_half_characters(body: bytearray) -> int:
    """By U+FFFD, in place. Returns how many there were."""
    escapes, count = body.replace(rb"\\", b"__"), 0  # an escaped backslash starts no escape
    for count, half in enumerate(_HALF_CHARACTER.finditer(escapes), 1):
        if count > MAX_HALF_CHARACTERS:
            message = f"the body has more than the limit of {MAX_HALF_CHARACTERS:,} lone surrogates"
            raise ApiError(413, message, code="request_too_large")
        body[half.start() : half.end()] = rb"\ufffd"
    return count


async def read_form(request: Request, lists: Collection[str]) -> Json:
    """The fields that are `lists` may come several times, with or without [] after their names."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, "the body must be multipart/form-data, with the recording as `file`")
    fields: Json = {}
    try:
        async with request.form(max_files=1, max_fields=_MAX_FIELDS) as form:
            for spelt, given in form.multi_items():
                value = await given.read() if isinstance(given, UploadFile) else given
                if (name := spelt.removesuffix("[]")) in lists:
                    fields.setdefault(name, []).append(value)
                else:
                    fields[name] = value
    except ValueError as error:
        raise ApiError(400, f"the form is not valid: {one_line(error)}") from None
    return fields
