"""The parts of /openapi.json that FastAPI cannot see: the bodies, the errors and the key."""

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from greenroom.protocols.endpoints import ENDPOINTS, MESSAGES
from greenroom.protocols.errors import Json
from greenroom.protocols.openai.transcriptions import UPLOADS, TranscriptionBody
from greenroom.protocols.parameters import CALLER_NAMES, Body
from greenroom.serve.settings import HttpSettings

_BODIES: dict[str, tuple[str, type[Body]]] = {
    **{url: ("application/json", endpoint.body) for url, endpoint in ENDPOINTS.items()},
    **dict.fromkeys(UPLOADS, ("multipart/form-data", TranscriptionBody)),
}
_KEYS = {
    "key": {"type": "http", "scheme": "bearer"},
    "anthropic_key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_REFERENCE = "#/components/schemas/{model}"
_TEXT, _ANY_TEXT = {"type": "string"}, {"type": ["string", "null"]}


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": [*properties]}


_ERRORS = {
    "Error": _object(error=_object(message=_TEXT, type=_TEXT, param=_ANY_TEXT, code=_ANY_TEXT)),
    "AnthropicError": _object(type={"const": "error"}, error=_object(type=_TEXT, message=_TEXT)),
}


def describe(app: FastAPI, settings: HttpSettings, models: list[str]) -> None:
    document = app.openapi()  # which keeps it, and serves it as it is left here
    document["components"] = {"schemas": _schemas(models)}
    if settings.api_key:
        document["components"]["securitySchemes"] = _KEYS

    for path, operations in document["paths"].items():
        [operation] = operations.values()
        if settings.api_key and path != "/health":
            operation["security"] = [{name: []} for name in _KEYS]
        if path.startswith("/v1/") or path in _BODIES:
            shape = "AnthropicError" if path.startswith(MESSAGES) else "Error"
            error = {"application/json": {"schema": _reference(shape)}}
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "An error", "content": error}
        if path in _BODIES:
            kind, body = _BODIES[path]
            content = {kind: {"schema": _reference(body.__name__)}}
            operation["requestBody"] = {"required": True, "content": content}
            if path not in ENDPOINTS or ENDPOINTS[path].can_stream:
                operation["responses"]["200"]["content"]["text/event-stream"] = {}
        if path in UPLOADS:
            operation["responses"]["200"]["content"]["text/plain"] = {}


def _schemas(models: list[str]) -> Json:
    bodies = [body for _, body in _BODIES.values()]
    _, found = models_json_schema([(b, "validation") for b in bodies], ref_template=_REFERENCE)
    for body in bodies:
        properties = found["$defs"][body.__name__]["properties"]
        properties["model"] = {"enum": models}
        properties |= {name: {"description": "Ignored."} for name in sorted(body.ignored)}
        properties |= {name: {"description": "Keeps the caches apart."} for name in CALLER_NAMES}
    return {**found["$defs"], **_ERRORS}


def _reference(name: str) -> Json:
    return {"$ref": _REFERENCE.format(model=name)}
