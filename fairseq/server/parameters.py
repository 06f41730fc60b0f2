"""Reading a request's parameters from its query string and from a JSON or form body."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import Any
from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from fairseq.config.server import MEBIBYTE
from fairseq.errors import UserError, format_list

_MAX_BUFFERED_BYTES = 256 * MEBIBYTE  # of all incomplete bodies
_MAX_FIELD_COUNT = 10_000
_INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")


class Parameters:
    """Typed access to a request's values. A wrong type raises UserError."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def get_string(self, name: str) -> str | None:
        """Return None if the value is absent or empty."""
        value = self.values.get(name)
        return None if value is None else _validate_string(name, value) or None

    def require_string(self, name: str) -> str:
        if (value := self.get_string(name)) is None:
            raise UserError(f"the parameter {name} is required")
        return value

    def get_strings(self, name: str) -> list[str]:
        """Accept a list, a repeated form field, or one string."""
        if (value := self.values.get(name)) is None:
            return []
        return [_validate_string(name, item) for item in (value if isinstance(value, list) else [value])]

    def require_strings(self, name: str) -> list[str]:
        if not (values := self.get_strings(name)):
            raise UserError(f"the parameter {name} is required")
        return values

    def get_choice(self, name: str, choices: Sequence[str]) -> str | None:
        """A JSON number or Boolean counts as its lower-case text."""
        if (value := self.values.get(name)) in (None, ""):
            return None
        if not isinstance(value, str | int) or (choice := str(value).lower()) not in choices:
            raise UserError(f"the parameter {name} must be one of {format_list(choices)}")
        return choice

    def get_count(self, name: str) -> int:
        """Return 0 if the value is absent."""
        value = self.values.get(name) or 0
        if not isinstance(value, str | int) or not re.fullmatch("[0-9]{1,9}", str(value)):
            raise UserError(f"the parameter {name} must be a non-negative integer")
        return int(value)

    def get_objects(self, name: str) -> list["Parameters"]:
        """Accept a list of JSON objects, or one object."""
        value = self.values.get(name) or []
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, dict) for item in items):
            raise UserError(f"the parameter {name} must contain JSON objects")
        return list(map(Parameters, items))


class ParameterReader:
    """Limits the size and the duration of each body, and the memory of all incomplete bodies."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._buffered_bytes = timeout, 0

    async def read_parameters(self, request: Request, max_body_bytes: int) -> Parameters:
        """A value in the body overrides that in the query string."""
        query, body = request.scope["query_string"], await self._read_body(request, max_body_bytes)
        values = _parse_urlencoded(query) if query else {}
        return Parameters(values | await _parse_body(request, body) if body else values)

    async def _read_body(self, request: Request, max_bytes: int) -> bytes:
        _require_body_size(int(request.headers.get("content-length", 0)), max_bytes)
        body = bytearray()
        try:
            async with asyncio.timeout(self._timeout):
                async for chunk in request.stream():
                    body += chunk
                    self._buffered_bytes += len(chunk)
                    _require_body_size(len(body), max_bytes)
                    if self._buffered_bytes - len(body) > _MAX_BUFFERED_BYTES:
                        raise HTTPException(429, "too many uploads are in progress; try again later")
        except TimeoutError:
            message = f"the request body is incomplete after {self._timeout:g} seconds"
            raise HTTPException(408, message, {"Connection": "close"}) from None
        finally:
            self._buffered_bytes -= len(body)
        return bytes(body)


def _require_body_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise HTTPException(413, f"the request body exceeds the limit of {max_bytes:,} bytes")


def _validate_string(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise UserError(f"the parameter {name} must be a string")
    if _INVALID_CHARACTER.search(value):
        raise UserError(f"the parameter {name} contains a NUL character or an unpaired surrogate")
    return value


async def _parse_body(request: Request, body: bytes) -> dict[str, Any]:
    match request.headers.get("content-type", "").partition(";")[0].strip().lower():
        case "application/json":
            return _parse_json(body)
        case "application/x-www-form-urlencoded" | "":
            return _parse_urlencoded(body)
        case "multipart/form-data":
            return await _parse_multipart(request, body)
    raise HTTPException(415, "the Content-Type must be application/json, or that of a form")


def _parse_json(body: bytes) -> dict[str, Any]:
    try:
        values = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise UserError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise UserError("the request body must be a JSON object")
    return values


def _parse_urlencoded(content: bytes) -> dict[str, Any]:
    try:
        fields = parse_qsl(content.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MAX_FIELD_COUNT)
    except UnicodeDecodeError:
        raise UserError("the form or query string is not UTF-8") from None
    except ValueError:
        raise HTTPException(413, f"the form exceeds the limit of {_MAX_FIELD_COUNT:,} fields") from None
    return _group_fields(fields)


async def _parse_multipart(request: Request, body: bytes) -> dict[str, Any]:
    async def stream_body() -> AsyncGenerator[bytes]:
        yield body

    parser = MultiPartParser(
        request.headers, stream_body(), max_files=0, max_fields=_MAX_FIELD_COUNT, max_part_size=len(body)
    )
    try:
        return _group_fields((await parser.parse()).multi_items())
    except (MultiPartException, ValueError) as error:
        raise UserError(f"the multipart form is invalid: {error}") from None


def _group_fields(fields: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A repeated field becomes a list."""
    groups: dict[str, list[Any]] = {}
    for name, value in fields:
        groups.setdefault(name, []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in groups.items()}
