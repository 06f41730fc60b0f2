"""LibreTranslate's protocol."""

from typing import Any

from starlette.exceptions import HTTPException

from fairseq.config.markup import MarkupConfig
from fairseq.server.alternatives import RankedResult
from fairseq.server.endpoints import (
    ADAPTER,
    STRING,
    WARNINGS,
    Access,
    Call,
    Endpoint,
    Schema,
    describe_array,
    describe_object,
    describe_string,
    describe_value,
)
from fairseq.server.languages import get_language_name
from fairseq.server.service import TranslationJob

_FORMATS = ("text", "html")
_HTML = MarkupConfig(tag_handling="html")


async def _translate_texts(call: Call) -> dict[str, Any]:
    parameters = call.parameters
    texts, source = parameters.require_strings("q"), parameters.get_string("source") or "auto"
    job = TranslationJob(
        texts,
        None if source.lower() == "auto" else source,
        parameters.require_string("target"),
        parameters.get_string("adapter"),
        _HTML if parameters.get_choice("format", _FORMATS) == "html" else None,
        alternative_count=parameters.get_count("alternatives"),
    )
    translations = await call.service.translate(call.account, job, call.request.receive)
    results = [translation.result for translation in translations]
    columns: dict[str, list[Any]] = {"translatedText": [result.text for result in results]}
    if job.source is None:
        columns["detectedLanguage"] = [translation.source._asdict() for translation in translations]
    if job.alternative_count:
        columns["alternatives"] = [item.alternatives if isinstance(item, RankedResult) else () for item in results]
    if any(result.warnings for result in results):
        columns["warnings"] = [result.warnings for result in results]
    return columns if isinstance(parameters.values["q"], list) else {key: items[0] for key, items in columns.items()}


async def _list_languages(call: Call) -> list[dict[str, Any]]:
    targets_by_code: dict[str, list[str]] = {}
    for pair in await call.service.list_pairs(call.account, call.parameters.get_string("adapter")):
        targets_by_code.setdefault(pair.source, []).append(pair.target)
        targets_by_code.setdefault(pair.target, [])
    return [
        {"code": code, "name": get_language_name(code), "targets": targets}
        for code, targets in sorted(targets_by_code.items())
    ]


async def _detect_language(call: Call) -> list[dict[str, Any]]:
    return [(await call.service.detect_language(call.account, call.parameters.require_string("q")))._asdict()]


async def _check_health(call: Call) -> dict[str, str]:
    if not call.service.scheduler.is_open:
        raise HTTPException(503, "the model is not running")
    return {"status": "ok"}


def _describe_one_or_many(schema: Schema) -> Schema:
    return {"anyOf": [schema, describe_array(schema)]}


_DETECTION = describe_object(language=STRING, confidence=describe_value("number", "From 0 to 100."))

ENDPOINTS = [
    Endpoint(
        ["POST", "GET"],
        "/translate",
        _translate_texts,
        "Translate texts. If q is a list, each field of the response is a list.",
        describe_object(
            translatedText=_describe_one_or_many(STRING),
            detectedLanguage=_describe_one_or_many(_DETECTION),
            alternatives=_describe_one_or_many(describe_array(STRING)),
            warnings=_describe_one_or_many(WARNINGS),
        ),
        {
            "q": _describe_one_or_many(STRING),
            "source": describe_string("A language code, or auto.", default="auto"),
            "target": describe_string("A language code."),
            "format": describe_string(enum=_FORMATS, default="text"),
            "alternatives": describe_value("integer", "The maximum number of other translations of plain text."),
            "adapter": ADAPTER,
            "api_key": STRING,
        },
        required=["q", "target"],
    ),
    Endpoint(
        ["GET"],
        "/languages",
        _list_languages,
        "List the languages, each with those into which it can be translated.",
        describe_array(describe_object(code=STRING, name=STRING, targets=describe_array(STRING))),
        {"adapter": ADAPTER},
        access=Access.OPTIONAL_KEY,
    ),
    Endpoint(
        ["POST"],
        "/detect",
        _detect_language,
        "Identify a text's language among those of the model.",
        describe_array(_DETECTION),
        {"q": STRING, "api_key": STRING},
        required=["q"],
    ),
    Endpoint(
        ["GET"],
        "/health",
        _check_health,
        "Check that the model is running.",
        describe_object(status=STRING),
        access=Access.PUBLIC,
    ),
]
