"""Every endpoint that takes JSON: its URL, its body, and the exchange that answers it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from greenroom.protocols.exchange import Context, Exchange
from greenroom.protocols.openai.chat import ChatCompletion
from greenroom.protocols.openai.chat_body import ChatBody
from greenroom.protocols.openai.completions import Completion, CompletionBody
from greenroom.protocols.parameters import Body

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


class Endpoint(NamedTuple):
    body: type[Body]
    exchange: Callable[[Context, Any], Exchange]


ENDPOINTS = {
    CHAT: Endpoint(ChatBody, ChatCompletion),
    COMPLETIONS: Endpoint(CompletionBody, Completion),
}
