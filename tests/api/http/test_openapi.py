"""Requests made up from /openapi.json, valid and not, get no 5xx and only documented answers."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from greenroom.protocols.endpoints import CHAT, COMPLETIONS
from greenroom.protocols.openai.transcriptions import TRANSCRIPTIONS

CHECKS = [not_a_server_error, checks.content_type_conformance, checks.response_schema_conformance]


@pytest.mark.parametrize("mode", list(GenerationMode))
@pytest.mark.parametrize(
    ("server", "method", "path"),
    [
        ("omni", "POST", CHAT),
        ("omni", "POST", COMPLETIONS),
        ("whisper", "POST", TRANSCRIPTIONS),
    ],
)
def test_no_request_is_a_server_error(request, server, method, path, mode):
    server = request.getfixturevalue(server)
    document = server.http.get("/openapi.json").json()
    for body in ("ChatBody", "CompletionBody"):  # a hundred answers would only take longer
        document["components"]["schemas"][body]["properties"]["n"]["maximum"] = 2
    operation = schemathesis.openapi.from_dict(document)[path][method]

    @seed(0)
    @settings(
        max_examples=25,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode))
    def check(case):
        case.call_and_validate(base_url=server.url, checks=CHECKS, timeout=120)

    check()
