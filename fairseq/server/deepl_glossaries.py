"""DeepL's protocol for glossaries. A glossary of version 2 has one dictionary, and one of version 3 has several."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from fairseq.config.lang_pair import LangPair
from fairseq.documents.glossary_files import parse_glossary
from fairseq.errors import UserError
from fairseq.server.endpoints import (
    BOOLEAN,
    INTEGER,
    STRING,
    Access,
    Call,
    Endpoint,
    describe_array,
    describe_object,
    describe_string,
)
from fairseq.server.glossaries import Dictionaries, StoredGlossary, format_entries, normalize_pair
from fairseq.server.languages import validate_language_code
from fairseq.server.parameters import Parameters
from fairseq.text.glossary import Glossary

_DELIMITERS = {"tsv": "\t", "csv": ","}
_TSV_TYPE = "text/tab-separated-values"
_MAX_NAME_LENGTH = 1024
_MAX_PENDING_CALLS = 32


class _GlossaryThread:
    """Runs handlers one at a time outside the event loop, since a large glossary takes seconds to parse."""

    def __init__(self) -> None:
        self._executor, self._pending_count = ThreadPoolExecutor(1, "glossary"), 0

    def wrap(self, handle: Callable[[Call], Any]) -> Callable[[Call], Awaitable[Any]]:
        async def handle_in_thread(call: Call) -> Any:
            if self._pending_count >= _MAX_PENDING_CALLS:
                raise HTTPException(429, "too many glossary requests are in progress; try again later")
            self._pending_count += 1
            try:
                return await asyncio.get_running_loop().run_in_executor(self._executor, handle, call)
            finally:
                self._pending_count -= 1

        return handle_in_thread


_run_in_thread = _GlossaryThread().wrap


def _parse_pair(parameters: Parameters) -> LangPair:
    codes = (validate_language_code(parameters.require_string(name)) for name in ("source_lang", "target_lang"))
    return normalize_pair(*codes)


def _parse_dictionaries(items: list[Parameters]) -> Dictionaries:
    dictionaries = {}
    for parameters in items:
        if (pair := _parse_pair(parameters)) in dictionaries:
            raise UserError(f"the request has two dictionaries for {pair}")
        delimiter = _DELIMITERS[parameters.get_choice("entries_format", list(_DELIMITERS)) or "tsv"]
        dictionaries[pair] = parse_glossary(parameters.require_string("entries"), delimiter, "entries")
        if not dictionaries[pair]:
            raise UserError(f"the dictionary for {pair} has no entries")
    return dictionaries


def _validate_name(name: str) -> str:
    if len(name) > _MAX_NAME_LENGTH:
        raise UserError(f"the parameter name exceeds {_MAX_NAME_LENGTH:,} characters")
    return name


def _get_id(call: Call) -> str:
    return call.request.path_params["glossary_id"]


def _get_glossary(call: Call) -> StoredGlossary:
    return call.glossaries.get_glossary(call.account, _get_id(call))


def _create_glossary(call: Call, dictionary_parameters: list[Parameters]) -> StoredGlossary:
    name = _validate_name(call.parameters.require_string("name"))
    if not dictionary_parameters:
        raise UserError("the parameter dictionaries is required")
    return call.glossaries.create_glossary(call.account, name, _parse_dictionaries(dictionary_parameters))


def _get_only_dictionary(glossary: StoredGlossary) -> tuple[LangPair, Glossary]:
    if len(glossary.dictionaries) != 1:
        raise UserError(f"the glossary has {len(glossary.dictionaries)} dictionaries; use /v3/glossaries")
    return next(iter(glossary.dictionaries.items()))


def _require_dictionary(dictionaries: Dictionaries, pair: LangPair) -> Glossary:
    if pair not in dictionaries:
        raise HTTPException(404, f"the glossary has no dictionary for {pair}")
    return dictionaries[pair]


def _format_dictionary(pair: LangPair, dictionary: Glossary) -> dict[str, Any]:
    return {"source_lang": pair.source, "target_lang": pair.target, "entry_count": len(dictionary)}


def _format_identity(glossary: StoredGlossary) -> dict[str, Any]:
    return {"glossary_id": glossary.id, "name": glossary.name, "creation_time": glossary.creation_time}


def _format_v2(glossary: StoredGlossary) -> dict[str, Any]:
    return _format_identity(glossary) | _format_dictionary(*_get_only_dictionary(glossary)) | {"ready": True}


def _format_v3(glossary: StoredGlossary) -> dict[str, Any]:
    dictionaries = [_format_dictionary(*item) for item in glossary.dictionaries.items()]
    return _format_identity(glossary) | {"dictionaries": dictionaries}


@_run_in_thread
def _create_v2(call: Call) -> dict[str, Any]:
    return _format_v2(_create_glossary(call, [call.parameters]))


@_run_in_thread
def _create_v3(call: Call) -> dict[str, Any]:
    return _format_v3(_create_glossary(call, call.parameters.get_objects("dictionaries")))


async def _list_v2(call: Call) -> dict[str, Any]:
    glossaries = call.glossaries.list_glossaries(call.account)
    return {"glossaries": [_format_v2(glossary) for glossary in glossaries if len(glossary.dictionaries) == 1]}


async def _list_v3(call: Call) -> dict[str, Any]:
    return {"glossaries": list(map(_format_v3, call.glossaries.list_glossaries(call.account)))}


async def _get_v2(call: Call) -> dict[str, Any]:
    return _format_v2(_get_glossary(call))


async def _get_v3(call: Call) -> dict[str, Any]:
    return _format_v3(_get_glossary(call))


@_run_in_thread
def _get_v2_entries(call: Call) -> Response:
    return Response(format_entries(_get_only_dictionary(_get_glossary(call))[1]), media_type=_TSV_TYPE)


@_run_in_thread
def _get_v3_entries(call: Call) -> dict[str, Any]:
    pair = _parse_pair(call.parameters)
    entries = format_entries(_require_dictionary(_get_glossary(call).dictionaries, pair))
    item = {"source_lang": pair.source, "target_lang": pair.target, "entries": entries, "entries_format": "tsv"}
    return {"dictionaries": [item]}


@_run_in_thread
def _update_glossary(call: Call) -> dict[str, Any]:
    name = _validate_name(call.parameters.get_string("name") or "")
    additions = _parse_dictionaries(call.parameters.get_objects("dictionaries"))

    def add_entries(dictionaries: Dictionaries) -> Dictionaries:
        merged = {
            pair: Glossary((dict(dictionaries[pair].entries) | dict(additions[pair].entries)).items())
            for pair in additions.keys() & dictionaries.keys()
        }
        return {**dictionaries, **additions, **merged}

    return _format_v3(call.glossaries.update_glossary(call.account, _get_id(call), add_entries, name))


@_run_in_thread
def _replace_dictionary(call: Call) -> dict[str, Any]:
    [(pair, dictionary)] = _parse_dictionaries([call.parameters]).items()
    call.glossaries.update_glossary(call.account, _get_id(call), lambda current: {**current, pair: dictionary})
    return _format_dictionary(pair, dictionary)


@_run_in_thread
def _delete_dictionary(call: Call) -> None:
    deleted_pair = _parse_pair(call.parameters)

    def remove_pair(dictionaries: Dictionaries) -> Dictionaries:
        _require_dictionary(dictionaries, deleted_pair)
        return {pair: dictionary for pair, dictionary in dictionaries.items() if pair != deleted_pair}

    call.glossaries.update_glossary(call.account, _get_id(call), remove_pair)


@_run_in_thread
def _delete_glossary(call: Call) -> None:
    call.glossaries.delete_glossary(call.account, _get_id(call))


_PAIR = {"source_lang": STRING, "target_lang": STRING}
_ENTRIES = _PAIR | {"entries": STRING, "entries_format": describe_string(enum=list(_DELIMITERS), default="tsv")}
_DICTIONARY = _PAIR | {"entry_count": INTEGER}
_IDENTITY = {"glossary_id": STRING, "name": STRING, "creation_time": describe_string(format="date-time")}
_V2_INFO = describe_object(**_IDENTITY, **_DICTIONARY, ready=BOOLEAN)
_V3_INFO = describe_object(**_IDENTITY, dictionaries=describe_array(describe_object(**_DICTIONARY)))
_V3_CONTENT = {"name": STRING, "dictionaries": describe_array(describe_object(**_ENTRIES))}
_V2_PATH, _V3_PATH = "/v2/glossaries/{glossary_id}", "/v3/glossaries/{glossary_id}"

ENDPOINTS = [
    Endpoint(
        ["POST"],
        "/v2/glossaries",
        _create_v2,
        "Create a glossary for one direction.",
        _V2_INFO,
        {"name": STRING} | _ENTRIES,
        ["name", *_PAIR, "entries"],
        Access.UPLOAD,
        status=201,
    ),
    Endpoint(
        ["GET"],
        "/v2/glossaries",
        _list_v2,
        "List this key's glossaries that have one direction.",
        describe_object(glossaries=describe_array(_V2_INFO)),
    ),
    Endpoint(["GET"], _V2_PATH, _get_v2, "Describe a glossary.", _V2_INFO),
    Endpoint(["DELETE"], _V2_PATH, _delete_glossary, "Delete a glossary.", status=204),
    Endpoint(
        ["GET"],
        f"{_V2_PATH}/entries",
        _get_v2_entries,
        "List its entries.",
        describe_string(contentMediaType=_TSV_TYPE),
    ),
    Endpoint(
        ["POST"],
        "/v3/glossaries",
        _create_v3,
        "Create a glossary with a dictionary for each direction.",
        _V3_INFO,
        _V3_CONTENT,
        list(_V3_CONTENT),
        Access.UPLOAD,
        status=201,
    ),
    Endpoint(
        ["GET"],
        "/v3/glossaries",
        _list_v3,
        "List this key's glossaries.",
        describe_object(glossaries=describe_array(_V3_INFO)),
    ),
    Endpoint(["GET"], _V3_PATH, _get_v3, "Describe a glossary.", _V3_INFO),
    Endpoint(
        ["PATCH"], _V3_PATH, _update_glossary, "Rename it or add entries.", _V3_INFO, _V3_CONTENT, access=Access.UPLOAD
    ),
    Endpoint(["DELETE"], _V3_PATH, _delete_glossary, "Delete a glossary.", status=204),
    Endpoint(
        ["GET"],
        f"{_V3_PATH}/entries",
        _get_v3_entries,
        "List the entries of one dictionary.",
        describe_object(dictionaries=_V3_CONTENT["dictionaries"]),
        _PAIR,
        list(_PAIR),
    ),
    Endpoint(
        ["PUT"],
        f"{_V3_PATH}/dictionaries",
        _replace_dictionary,
        "Create or replace one dictionary.",
        describe_object(**_DICTIONARY),
        _ENTRIES,
        [*_PAIR, "entries"],
        Access.UPLOAD,
    ),
    Endpoint(
        ["DELETE"],
        f"{_V3_PATH}/dictionaries",
        _delete_dictionary,
        "Delete one dictionary.",
        parameters=_PAIR,
        required=list(_PAIR),
        status=204,
    ),
]
