"""What an operator decides about the HTTP side of the service."""

import re
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)

from greenroom.serve.http.addresses import is_loopback

WAYS_TO_SERVE_OTHERS = "set GREENROOM_API_KEY, or open it to all with --allow-anyone"

_NAME_AND_PORT = r"([\w-]+(\.[\w-]+)*|\[[0-9a-f:.]+\])(:(?P<port>[0-9]{1,5}))?"


def _media_host(text: str) -> str:
    match = re.fullmatch(rf"(\*\.)?{_NAME_AND_PORT}", host := text.lower())
    if not match or int(match["port"] or 0) >= 2**16:
        raise ValueError(f"{text!r} is not like example.com, *.example.com or example.com:8080")
    return host


def _origin(text: str) -> str:
    if not re.fullmatch(rf"[a-z][\w+.-]*://{_NAME_AND_PORT}", origin := text.lower().rstrip("/")):
        raise ValueError(f"{text!r} is not like https://example.com or http://localhost:3000")
    return origin


class HttpSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    api_key: SecretStr | None = None
    allow_anyone: bool = False
    host: str = Field(default="127.0.0.1", min_length=1)  # an empty one would mean every interface
    media_hosts: list[Annotated[str, AfterValidator(_media_host)]] = []
    allowed_origins: list[Annotated[str, AfterValidator(_origin)]] = []
    share_cache: bool = False
    page: bool = True

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        """An empty one is what an unset variable gives, and must not pass for no key."""
        if key is not None and not re.fullmatch("[!-~]+", key.get_secret_value()):
            raise ValueError("it must be one or more ASCII characters, with no spaces")
        return key

    @model_validator(mode="after")
    def _says_who_may_call(self) -> Self:
        if self.api_key and self.allow_anyone:
            raise ValueError("allow_anyone contradicts the API key, which is set too")
        if self.is_for_this_machine and not is_loopback(self.host):
            raise ValueError(f"host {self.host} is on the network: {WAYS_TO_SERVE_OTHERS}")
        return self

    @property
    def is_for_this_machine(self) -> bool:
        return not self.api_key and not self.allow_anyone
