"""Reading a request's body: JSON, or a form with a file."""

import codecs
import io
import re
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from pydantic_core import from_json
from starlette.datastructures import UploadFile
from starlette.requests import Request

from greenroom.pipeline.errors import UnavailableError, one_line
from greenroom.protocols.errors import ApiError, Json

# A value takes a few bytes in a body and a hundred in memory, and parsing holds up every stream.
MAX_JSON_MARKS = 1_000_000
MAX_HALF_CHARACTERS = 100_000
_MAX_FIELDS, _FIELD_BYTES = 64, 16 << 10

# The escape of a surrogate that lacks its partner, as where JavaScript has cut a string.
_HIGH, _LOW = rb"[dD][89abAB][0-9a-fA-F]{2}", rb"[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_CHARACTER = re.compile(rb"\\u(?:%b(?!\\u%b)|%b(?<!\\u%b.{6}))" % (_HIGH, _LOW, _LOW, _HIGH))


async def read_json(request: Request) -> object:
    """Whatever its declared type, as `curl -d` calls it a form."""
    buffer = io.BytesIO()  # which gives its bytes without a copy; the parser copies a bytearray
    async for part in request.stream():
        buffer.write(part)
    body = buffer.getvalue()
    if len(body) > MAX_JSON_MARKS and sum(map(body.count, b",[{")) > MAX_JSON_MARKS:
        message = f"the body has more than the limit of {MAX_JSON_MARKS:,} commas and brackets"
        raise ApiError(413, message, code="request_too_large")
    try:
        return _parsed(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {one_line(error)}") from None


def _parsed(body: bytes) -> object:
    try:
        return from_json(body, allow_inf_nan=False)
    except ValueError:
        if (mended := _without_half_characters(body)) == body:
            raise
    return from_json(mended, allow_inf_nan=False)


def _without_half_characters(body: bytes) -> bytes:
    escapes = body.replace(rb"\\", b"__")  # an escaped backslash starts no escape
    mended = io.BytesIO(body)
    for count, half in enumerate(_HALF_CHARACTER.finditer(escapes), 1):
        if count > MAX_HALF_CHARACTERS:
            message = f"the body has more than the limit of {MAX_HALF_CHARACTERS:,} lone surrogates"
            raise ApiError(413, message, code="request_too_large")
        mended.seek(half.start())
        mended.write(rb"\ufffd")
    return mended.getvalue()


@asynccontextmanager
async def read_form(request: Request, lists: Collection[str]) -> AsyncIterator[Json]:
    """The fields that are `lists` may come several times, with or without [] after their names.

    Its file is spooled to a temporary one, which has no name and so cannot be left behind.
    """
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, "the body must be multipart/form-data, with the recording as `file`")
    try:
        form = await request.form(max_files=1, max_fields=_MAX_FIELDS, max_part_size=_FIELD_BYTES)
    except ValueError as error:
        raise ApiError(400, f"the form is not valid: {one_line(error)}") from None
    except OSError as error:
        raise UnavailableError(f"the server cannot keep the upload: {error.strerror}") from None

    try:
        fields: Json = {}
        for spelt, given in form.multi_items():
            name = spelt.removesuffix("[]")
            if isinstance(given, UploadFile) and name != "file":
                raise ApiError(400, "the recording must be the form's `file`", param="file")
            value = given.file if isinstance(given, UploadFile) else given
            fields[name] = [*fields.get(name, ()), value] if name in lists else value
        yield fields
    finally:
        await form.close()
