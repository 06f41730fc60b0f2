"""The ASGI application: routing, authentication, each protocol's errors, and the operator's endpoints."""

import asyncio
import logging
import time
import traceback
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from fairseq.config.server import ServeConfig
from fairseq.errors import UserError, is_out_of_memory
from fairseq.server import deepl, deepl_glossaries, libretranslate, metrics
from fairseq.server.accounts import ANONYMOUS, Account, AccountStore
from fairseq.server.endpoints import (
    STRING,
    Access,
    Call,
    Endpoint,
    describe_array,
    describe_object,
    describe_string,
    get_error_key,
)
from fairseq.server.glossaries import GlossaryStore
from fairseq.server.openapi import describe_api
from fairseq.server.origins import OriginPolicy
from fairseq.server.page import create_page_response
from fairseq.server.parameters import ParameterReader, Parameters
from fairseq.server.service import TranslationService

logger = logging.getLogger(__name__)

_DISCONNECTED_STATUS = 499  # nginx's convention; only the metrics show it
_KEY_SCHEMES = ("deepl-auth-key", "bearer")
_COMMON_HEADERS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]


class Application:
    def __init__(
        self, config: ServeConfig, service: TranslationService, accounts: AccountStore, glossaries: GlossaryStore
    ) -> None:
        self._service, self._accounts, self._glossaries, self._limits = service, accounts, glossaries, config.limits
        self._origin_policy, self._reader = OriginPolicy(config.server), ParameterReader(config.limits.client_timeout)
        self._metrics = metrics.Metrics(service)
        self._endpoints = [
            *libretranslate.ENDPOINTS,
            *deepl.ENDPOINTS,
            *deepl_glossaries.ENDPOINTS,
            *self._create_operator_endpoints(),
        ]
        self._path_patterns = [compile_path(endpoint.path)[0] for endpoint in self._endpoints]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, request, route = time.perf_counter(), Request(scope, receive), "unmatched"
        try:
            self._origin_policy.require_allowed(request)
            endpoint = self._find_endpoint(scope)
            route = endpoint.path
            response = await self._call_endpoint(endpoint, request)
        except (Exception, asyncio.CancelledError) as error:
            status, message, headers = _describe_error(error, route)
            response = JSONResponse({get_error_key(scope["path"]): message}, status, headers)
        self._metrics.record_request(route, response.status_code, time.perf_counter() - start_time)
        response.raw_headers += _COMMON_HEADERS
        await response(scope, receive, send)

    def _find_endpoint(self, scope: Scope) -> Endpoint:
        """Also set the path parameters in `scope`."""
        method, allowed_methods = "GET" if scope["method"] == "HEAD" else scope["method"], list[str]()
        for pattern, endpoint in zip(self._path_patterns, self._endpoints, strict=True):
            if match := pattern.fullmatch(scope["path"]):
                if method in endpoint.methods:
                    scope["path_params"] = match.groupdict()
                    return endpoint
                allowed_methods += endpoint.methods
        if allowed_methods:
            raise HTTPException(405, f"this path does not accept {method}", {"Allow": ", ".join(allowed_methods)})
        raise HTTPException(404, "there is no such path; /openapi.json lists the paths")

    async def _call_endpoint(self, endpoint: Endpoint, request: Request) -> Response:
        max_body_bytes = self._limits.max_body_bytes
        if endpoint.access is Access.UPLOAD:
            self._authenticate(endpoint, request, Parameters(dict(request.query_params)))
            max_body_bytes = max(max_body_bytes, self._limits.max_glossary_bytes)
        parameters = await self._reader.read_parameters(request, max_body_bytes)
        account = self._authenticate(endpoint, request, parameters)
        content = await endpoint.handle(Call(request, parameters, account, self._service, self._glossaries))
        if isinstance(content, Response):
            return content
        return Response(status_code=endpoint.status) if content is None else JSONResponse(content, endpoint.status)

    def _authenticate(self, endpoint: Endpoint, request: Request, parameters: Parameters) -> Account:
        """DeepL's older clients send the parameter `auth_key`."""
        if endpoint.access is Access.PUBLIC:
            return ANONYMOUS
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        header_key = credentials.strip() if scheme.lower() in _KEY_SCHEMES else None
        key = header_key or parameters.get_string("api_key") or parameters.get_string("auth_key")
        if key is None and endpoint.access is Access.OPTIONAL_KEY and self._accounts.requires_key:
            return ANONYMOUS
        return self._accounts.authenticate(key)

    def _create_operator_endpoints(self) -> list[Endpoint]:
        async def list_adapters(call: Call) -> dict[str, Any]:
            names = await call.service.list_adapters(call.account)
            return {"adapters": names, "default_adapter": call.account.default_adapter}

        async def get_metrics(call: Call) -> Response:
            return Response(self._metrics.format_text(), media_type=metrics.MEDIA_TYPE)

        async def get_description(call: Call) -> dict[str, Any]:
            return describe_api(self._endpoints)

        async def get_page(call: Call) -> Response:
            return create_page_response()

        adapter_list = describe_object(adapters=describe_array(STRING), default_adapter={"type": ["string", "null"]})
        text, html = describe_string(contentMediaType="text/plain"), describe_string(contentMediaType="text/html")
        public = Access.PUBLIC
        return [
            Endpoint(["GET"], "/adapters", list_adapters, "List the adapters that this key can use.", adapter_list),
            Endpoint(["GET"], "/metrics", get_metrics, "Prometheus metrics.", text, access=public),
            Endpoint(["GET"], "/openapi.json", get_description, "This description.", describe_object(), access=public),
            Endpoint(["GET"], "/", get_page, "A page to try a text with and without an adapter.", html, access=public),
        ]


def _describe_error(error: BaseException, route: str) -> tuple[int, str, Mapping[str, str] | None]:
    """Return the status, the message and the headers of the response."""
    if isinstance(error, HTTPException):
        return error.status_code, error.detail, {"Retry-After": "1"} if error.status_code == 429 else error.headers
    if isinstance(error, UserError):
        return 400, str(error), None
    if isinstance(error, ClientDisconnect):
        return _DISCONNECTED_STATUS, "the client has disconnected", None
    if not isinstance(error, Exception):  # uvicorn cancels the task after --drain-timeout
        return 503, "the server is shutting down", None
    if is_out_of_memory(error):
        logger.error(f"{route} ran out of memory")
        return 503, "the server is out of memory; try again later", None
    # The exception's message may quote a client's text.
    logger.error(f"{route} raised {type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__))}")
    return 500, "internal error; the server's log has the traceback", None
