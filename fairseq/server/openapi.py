"""The OpenAPI description. It is the same for every key, and names no adapter or glossary."""

import re
from collections.abc import Iterable
from typing import Any

from fairseq import __version__
from fairseq.server.endpoints import STRING, Access, Endpoint, describe_object, get_error_key

_BODY_METHODS = ("POST", "PUT", "PATCH")
_FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data")
_SECURITY_SCHEMES = {
    "header": {"type": "apiKey", "in": "header", "name": "Authorization", "description": "DeepL-Auth-Key KEY"},
    "bearer": {"type": "http", "scheme": "bearer"},
    "query": {"type": "apiKey", "in": "query", "name": "api_key"},
}
_ERROR_DESCRIPTION = (
    "400: an invalid parameter. 403: an invalid key, host or origin. 404: no such glossary. 408: an incomplete body. "
    "413: a limit is exceeded. 415: an unknown Content-Type. 422: a damaged adapter. 429: the queue is full."
)


def describe_api(endpoints: Iterable[Endpoint]) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        for method in endpoint.methods:
            paths.setdefault(endpoint.path, {})[method.lower()] = _describe_operation(endpoint, method)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "fairseq-serve",
            "version": __version__,
            "description": "Translation with adapters, through LibreTranslate's and DeepL's protocols.",
        },
        "paths": paths,
        "components": {"securitySchemes": _SECURITY_SCHEMES},
    }


def _describe_operation(endpoint: Endpoint, method: str) -> dict[str, Any]:
    success: dict[str, Any] = {"description": "Success."}
    if schema := endpoint.response:
        success["content"] = {schema.get("contentMediaType", "application/json"): {"schema": schema}}
    error_content = {"application/json": {"schema": describe_object(**{get_error_key(endpoint.path): STRING})}}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": STRING}
        for name in re.findall(r"{(\w+)}", endpoint.path)
    ]
    operation: dict[str, Any] = {
        "operationId": "_".join(re.findall(r"[a-z0-9]+", f"{method.lower()} {endpoint.path}")),
        "summary": endpoint.summary,
        "parameters": parameters,
        "responses": {
            str(endpoint.status): success,
            "4XX": {"description": _ERROR_DESCRIPTION, "content": error_content},
        },
    }
    if endpoint.access is not Access.PUBLIC:
        alternatives: list[dict[str, Any]] = [{name: []} for name in _SECURITY_SCHEMES]
        operation["security"] = [*alternatives, {}] if endpoint.access is Access.OPTIONAL_KEY else alternatives
    if method not in _BODY_METHODS:
        parameters += [
            {"name": name, "in": "query", "required": name in endpoint.required, "schema": schema}
            for name, schema in endpoint.parameters.items()
        ]
    elif endpoint.parameters:
        body = {"schema": describe_object(**endpoint.parameters) | {"required": list(endpoint.required)}}
        form_types = () if "dictionaries" in endpoint.parameters else _FORM_TYPES  # a form cannot nest objects
        operation["requestBody"] = {"content": dict.fromkeys(("application/json", *form_types), body)}
    return operation
