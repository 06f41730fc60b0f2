"""Declaring an endpoint once, for both routing and the OpenAPI description."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from starlette.requests import Request

from fairseq.server.accounts import Account
from fairseq.server.glossaries import GlossaryStore
from fairseq.server.parameters import Parameters
from fairseq.server.service import TranslationService

type Schema = dict[str, Any]  # JSON Schema


class Call(NamedTuple):
    """An authenticated request, and the server's state."""

    request: Request
    parameters: Parameters
    account: Account
    service: TranslationService
    glossaries: GlossaryStore


class Access(Enum):
    PUBLIC = auto()
    OPTIONAL_KEY = auto()
    KEY = auto()
    UPLOAD = auto()  # the key is checked before the body is read, and the body has the limit of glossaries


@dataclass(frozen=True)
class Endpoint:
    methods: Sequence[str]
    path: str
    handle: Callable[[Call], Awaitable[Any]]  # returns a Response, or the value of a JSON body
    summary: str
    response: Schema | None = None  # with "contentMediaType", unless it is JSON
    parameters: Mapping[str, Schema] = field(default_factory=dict)
    required: Sequence[str] = ()
    access: Access = Access.KEY
    status: int = 200


def get_error_key(path: str) -> str:
    """Return the field that holds an error's text in the protocol of `path`: DeepL's, or else LibreTranslate's."""
    return "message" if path.startswith(("/v2/", "/v3/")) else "error"


def describe_value(json_type: str, description: str | None = None, **keywords: Any) -> Schema:
    return {"type": json_type, **({"description": description} if description else {}), **keywords}


def describe_string(description: str | None = None, **keywords: Any) -> Schema:
    return describe_value("string", description, **keywords)


def describe_array(items: Schema, description: str | None = None) -> Schema:
    return describe_value("array", description, items=items)


def describe_object(**properties: Schema) -> Schema:
    return describe_value("object", properties=properties)


STRING, INTEGER, BOOLEAN = map(describe_value, ("string", "integer", "boolean"))
ADAPTER = describe_string("An adapter's name, or none for the bare parent. By default, the key's default adapter.")
WARNINGS = describe_array(STRING, "Present if a translation is incomplete, as when it reached the maximum length.")
