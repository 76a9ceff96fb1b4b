"""Errors in Anthropic's shape."""

from greenroom.protocols.errors import TOO_LONG, ApiError, Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def anthropic_error(error: ApiError) -> Json:
    kind = _TYPES.get(error.status, "invalid_request_error")
    # Anthropic has no codes, so these words tell its clients to shorten the conversation.
    is_too_long = error.body["error"]["code"] == TOO_LONG
    message = f"prompt is too long: {error}" if is_too_long else str(error)
    return {"type": "error", "error": {"type": kind, "message": message}}
