"""The parts of /openapi.json that FastAPI cannot see: the bodies, the errors and the key."""

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from greenroom.protocols.endpoints import ENDPOINTS
from greenroom.protocols.errors import Json
from greenroom.protocols.openai.transcriptions import UPLOADS, TranscriptionBody
from greenroom.protocols.parameters import CALLER_NAMES, Body
from greenroom.serve.settings import HttpSettings

_BODIES: dict[str, tuple[str, type[Body]]] = {
    **{url: ("application/json", endpoint.body) for url, endpoint in ENDPOINTS.items()},
    **dict.fromkeys(UPLOADS, ("multipart/form-data", TranscriptionBody)),
}
_REFERENCE = "#/components/schemas/{model}"
_DETAILS = {
    "message": {"type": "string"},
    "type": {"type": "string"},
    "param": {"type": ["string", "null"]},
    "code": {"type": ["string", "null"]},
}
_ERROR = {
    "type": "object",
    "properties": {"error": {"type": "object", "properties": _DETAILS, "required": [*_DETAILS]}},
    "required": ["error"],
}


def describe(app: FastAPI, settings: HttpSettings, models: list[str]) -> None:
    document = app.openapi()  # which keeps it, and serves it as it is left here
    document["components"] = {"schemas": _schemas(models)}
    if settings.api_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    error = {"application/json": {"schema": _reference("Error")}}

    for path, operations in document["paths"].items():
        [operation] = operations.values()
        if settings.api_key and path != "/health":
            operation["security"] = [{"key": []}]
        if path.startswith("/v1/"):
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "An error", "content": error}
        if path in _BODIES:
            kind, body = _BODIES[path]
            content = {kind: {"schema": _reference(body.__name__)}}
            operation["requestBody"] = {"required": True, "content": content}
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
    return {**found["$defs"], "Error": _ERROR}


def _reference(name: str) -> Json:
    return {"$ref": _REFERENCE.format(model=name)}
