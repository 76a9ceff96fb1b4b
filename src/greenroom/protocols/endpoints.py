"""Every endpoint that takes JSON: its URL, its body, and the exchange that answers it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from greenroom.protocols.anthropic.body import CountBody, MessagesBody
from greenroom.protocols.anthropic.messages import Messages
from greenroom.protocols.chat.exchanges import TokenCounting
from greenroom.protocols.exchange import Context, Exchange
from greenroom.protocols.openai.chat import ChatCompletion
from greenroom.protocols.openai.chat_body import ChatBody
from greenroom.protocols.openai.completions import Completion, CompletionBody
from greenroom.protocols.openai.responses import InputTokens, Response
from greenroom.protocols.openai.responses_body import ResponsesBody
from greenroom.protocols.parameters import Body
from greenroom.protocols.vllm.tokens import (
    Detokenization,
    DetokenizeBody,
    Tokenization,
    TokenizeBody,
)

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"


class Endpoint(NamedTuple):
    body: type[Body]
    exchange: Callable[[Context, Any], Exchange]
    can_stream: bool = True


ENDPOINTS = {
    CHAT: Endpoint(ChatBody, ChatCompletion),
    COMPLETIONS: Endpoint(CompletionBody, Completion),
    RESPONSES: Endpoint(ResponsesBody, Response),
    f"{RESPONSES}/input_tokens": Endpoint(ResponsesBody, InputTokens, can_stream=False),
    MESSAGES: Endpoint(MessagesBody, Messages),
    f"{MESSAGES}/count_tokens": Endpoint(CountBody, TokenCounting, can_stream=False),
    "/tokenize": Endpoint(TokenizeBody, Tokenization, can_stream=False),
    "/detokenize": Endpoint(DetokenizeBody, Detokenization, can_stream=False),
}
