"""Errors in OpenAI's shape, with its status codes."""

import logging
import traceback
from typing import Any

from greenroom.pipeline.errors import GreenroomError, InputError, OverloadedError
from greenroom.pipeline.prompt.room import is_too_long
from greenroom.protocols.allocator import trim_soon

logger = logging.getLogger(__name__)

Json = dict[str, Any]

TOO_LONG = "context_length_exceeded"


class ApiError(GreenroomError):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retryable = status in (408, 429, 503)
        self.body = error_body(status, message, param=param, code=code)

    @staticmethod
    def of(error: Exception) -> "ApiError":
        """The end of an error's way. Its traceback goes, and with that the request's body.

        They form a cycle with the task that failed, which only a rare full collection would free.
        """
        refusal = ApiError._answering(error)
        error.__traceback__ = error.__context__ = error.__cause__ = None
        trim_soon()
        return refusal

    @staticmethod
    def _answering(error: Exception) -> "ApiError":
        message = str(error)
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InputError):
            code = TOO_LONG if is_too_long(error) else None
            return ApiError(400, message, code=code)
        if isinstance(error, OverloadedError):
            return ApiError(429, message, code="rate_limit_exceeded")
        if isinstance(error, GreenroomError):
            return ApiError(503 if error.retryable else 500, message)
        # Where it happened, but not what it says: that may quote a prompt.
        where = "".join(traceback.format_tb(error.__traceback__))
        logger.error("a request failed with %s at\n%s", type(error).__name__, where)
        return ApiError(500, f"the server failed with {type(error).__name__}")


def error_body(
    status: int, message: str, *, param: str | None = None, code: str | None = None
) -> Json:
    kind = "rate_limit_error" if status == 429 else "invalid_request_error"
    kind = "server_error" if status >= 500 else kind
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
