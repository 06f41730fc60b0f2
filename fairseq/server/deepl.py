"""DeepL's protocol for translation, languages and usage."""

from typing import Any

from fairseq.config.flags import parse_names
from fairseq.config.markup import MarkupConfig
from fairseq.errors import UserError
from fairseq.server.endpoints import (
    ADAPTER,
    BOOLEAN,
    INTEGER,
    STRING,
    WARNINGS,
    Call,
    Endpoint,
    describe_array,
    describe_object,
    describe_string,
    describe_value,
)
from fairseq.server.languages import get_language_name
from fairseq.server.parameters import Parameters
from fairseq.server.service import TranslationJob

_CHARACTER_LIMIT = 10**12  # there is no quota, but clients need a number
_MAX_GLOSSARY_IDS = 5
_TAG_SYNTAXES = ("xml", "html")
_SPLITTING_MODES = ("0", "1", "nonewlines")
_BOOLEANS = ("false", "true", "0", "1")
_FEATURES_BY_RESOURCE = {"translate_text": ("glossary", "tag_handling"), "glossary": ()}


def _parse_job(parameters: Parameters, texts: list[str]) -> TranslationJob:
    markup = None
    if tag_handling := parameters.get_choice("tag_handling", _TAG_SYNTAXES):
        markup = MarkupConfig(tag_handling, parse_names(",".join(parameters.get_strings("ignore_tags"))))
    splitting_mode = parameters.get_choice("split_sentences", _SPLITTING_MODES) or "1"
    if splitting_mode != "1" and not markup:
        texts = [" ".join(text.splitlines()) for text in texts]
    return TranslationJob(
        texts,
        parameters.get_string("source_lang"),
        parameters.require_string("target_lang"),
        parameters.get_string("adapter"),
        markup,
        _parse_glossary_ids(parameters),
        splits_sentences=splitting_mode != "0",
    )


def _parse_glossary_ids(parameters: Parameters) -> list[str]:
    glossary_ids = parameters.get_strings("glossary_id")
    for container in (parameters, *parameters.get_objects("customizations")):
        glossary_ids += container.get_strings("glossary_ids")
    if len(glossary_ids) > _MAX_GLOSSARY_IDS:
        raise UserError(f"a request can use at most {_MAX_GLOSSARY_IDS} glossaries, not {len(glossary_ids)}")
    return list(filter(None, glossary_ids))


async def _translate_texts(call: Call) -> dict[str, Any]:
    job = _parse_job(call.parameters, call.parameters.require_strings("text"))
    shows_characters = call.parameters.get_choice("show_billed_characters", _BOOLEANS) in ("true", "1")
    translations = await call.service.translate(call.account, job, call.request.receive)
    items = []
    for text, (result, source) in zip(job.texts, translations, strict=True):
        item: dict[str, Any] = {"detected_source_language": source.language.upper(), "text": result.text}
        if shows_characters:
            item["billed_characters"] = len(text)
        if result.warnings:
            item["warnings"] = result.warnings
        items.append(item)
    return {"translations": items}


async def _get_usage(call: Call) -> dict[str, int]:
    return {"character_count": call.service.character_counts[call.account.name], "character_limit": _CHARACTER_LIMIT}


async def _list_sides(call: Call) -> tuple[set[str], set[str]]:
    """Return the source languages and the target languages."""
    pairs = await call.service.list_pairs(call.account, call.parameters.get_string("adapter"))
    return {pair.source for pair in pairs}, {pair.target for pair in pairs}


async def _list_v3_languages(call: Call) -> list[dict[str, Any]]:
    resource = call.parameters.get_string("resource") or "translate_text"
    if resource not in _FEATURES_BY_RESOURCE:  # no language supports documents, voice and so on
        return []
    sources, targets = await _list_sides(call)
    return [
        {
            "lang": code.lower(),
            "name": get_language_name(code),
            "usable_as_source": code in sources,
            "usable_as_target": code in targets,
            "status": "stable",
            "features": {feature: {"status": "stable"} for feature in _FEATURES_BY_RESOURCE[resource]},
        }
        for code in sorted(sources | targets)
    ]


async def _list_v2_languages(call: Call) -> list[dict[str, Any]]:
    is_target = call.parameters.get_choice("type", ("source", "target")) == "target"
    codes = sorted((await _list_sides(call))[is_target])
    return [{"language": code.upper(), "name": get_language_name(code), "supports_formality": False} for code in codes]


async def _list_glossary_pairs(call: Call) -> dict[str, Any]:
    pairs = await call.service.list_pairs(call.account, None)
    items = [{"source_lang": pair.source.lower(), "target_lang": pair.target.lower()} for pair in pairs]
    return {"supported_languages": items}


ENDPOINTS = [
    Endpoint(
        ["POST", "GET"],
        "/v2/translate",
        _translate_texts,
        "Translate texts. DeepL's other parameters, such as formality and context, are accepted without effect.",
        describe_object(
            translations=describe_array(
                describe_object(
                    detected_source_language=STRING, text=STRING, billed_characters=INTEGER, warnings=WARNINGS
                )
            )
        ),
        {
            "text": describe_array(STRING),
            "source_lang": describe_string("By default, it is identified for each text."),
            "target_lang": STRING,
            "split_sentences": describe_string(enum=_SPLITTING_MODES, default="1"),
            "glossary_id": describe_string("By default, the key's default glossary."),
            "glossary_ids": describe_array(STRING, f"At most {_MAX_GLOSSARY_IDS}, in order of precedence."),
            "tag_handling": describe_string(enum=_TAG_SYNTAXES),
            "ignore_tags": describe_array(STRING, "Elements whose content is not translated."),
            "show_billed_characters": BOOLEAN,
            "adapter": ADAPTER,
        },
        required=["text", "target_lang"],
    ),
    Endpoint(
        ["GET", "POST"],
        "/v2/usage",
        _get_usage,
        "Count the characters that this key has translated since the server started.",
        describe_object(character_count=INTEGER, character_limit=INTEGER),
    ),
    Endpoint(
        ["GET"],
        "/v3/languages",
        _list_v3_languages,
        "List the languages.",
        describe_array(
            describe_object(
                lang=STRING,
                name=STRING,
                usable_as_source=BOOLEAN,
                usable_as_target=BOOLEAN,
                status=STRING,
                features=describe_value("object"),
            )
        ),
        {"resource": describe_string(enum=list(_FEATURES_BY_RESOURCE)), "adapter": ADAPTER},
    ),
    Endpoint(
        ["GET", "POST"],
        "/v2/languages",
        _list_v2_languages,
        "List the source or the target languages.",
        describe_array(describe_object(language=STRING, name=STRING, supports_formality=BOOLEAN)),
        {"type": describe_string(enum=["source", "target"], default="source"), "adapter": ADAPTER},
    ),
    Endpoint(
        ["GET"],
        "/v2/glossary-language-pairs",
        _list_glossary_pairs,
        "List the directions in which a glossary can apply.",
        describe_object(supported_languages=describe_array(describe_object(source_lang=STRING, target_lang=STRING))),
    ),
]
