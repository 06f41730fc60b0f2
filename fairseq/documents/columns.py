"""Selecting the source and the target among a table's column names or a JSON object's keys."""

import re
from collections.abc import Sequence
from functools import cache

from babel import Locale, localedata

from fairseq.config.lang_pair import LangPair
from fairseq.errors import UserError, format_list
from fairseq.text.language_codes import find_matching_codes, get_base_language

_ROLE_NAMES = (
    {"source", "src", "original", "input", "msgid", "term", "text"},
    {"target", "tgt", "trg", "translation", "translated", "output", "msgstr", "reference"},
)
_GENERIC_WORDS = {"text", "term", "terms", "segment", "sentence", "string", "phrase", "seg"}
_MAX_NAME_LENGTH = 60
_CODE = re.compile(r"[a-z]{2,3}(?:[-_](?:[a-z]{2}|[a-z]{4}|\d{3})){0,2}")


def find_columns(
    names: Sequence[str], pair: LangPair, explicit_names: Sequence[str], location: str, remedy: str
) -> tuple[int, int] | None:
    """Return the indices of the source and the target in `names`, or None if `names` does not identify both."""
    names = [name.strip().casefold() for name in names]
    if explicit_names:
        matches = [_find_indices(names, {name.casefold()}) for name in explicit_names]
    else:
        codes = [_parse_language(name, pair) for name in names]
        matches = [_find_indices(codes, set(find_matching_codes(code, filter(None, codes)))) for code in pair.languages]
        if not all(matches):
            role_matches = [_find_role(names, role_names) for role_names in _ROLE_NAMES]
            matches = [by_language or by_role for by_language, by_role in zip(matches, role_matches, strict=True)]
    if not all(matches) or (matches[0] == matches[1] and len(matches[0]) == 1):
        return None
    for language, indices in zip(explicit_names or pair.languages, matches, strict=True):
        if len(indices) > 1:
            candidates = format_list(f"{index + 1} ({names[index]})" for index in indices)
            raise UserError(f"{location}: {language} could be any of the columns {candidates}; {remedy}")
    return matches[0][0], matches[1][0]


def has_column_names(cells: Sequence[str], pair: LangPair) -> bool:
    """Whether `cells` are a header: they name two languages or roles."""
    names = [cell.casefold() for cell in cells]
    meanings = {_parse_language(name, pair) for name in names} - {None}
    codes = {code for code in meanings if code and (len(code) == 2 or not code.isalpha())}  # not a word such as "car"
    return len(codes) + sum(bool(_find_role(names, role_names)) for role_names in _ROLE_NAMES) >= 2


def _find_indices(values: Sequence[str | None], expected: set[str]) -> list[int]:
    return [index for index, value in enumerate(values) if value in expected]


def _find_role(names: Sequence[str], role_names: set[str]) -> list[int]:
    """Return the indices of names such as `Source` or `source_text`, or else of one such as `Term`."""
    roles = [" ".join(word for word in re.findall(r"[^\W_]+", name) if word not in _GENERIC_WORDS) for name in names]
    return _find_indices(roles, role_names) or _find_indices(names, role_names)


def _parse_language(name: str, pair: LangPair) -> str | None:
    """Return the language code in a lower-case name such as `en-us`, `text_en`, `source (en)` or `english (us)`."""
    if len(name) > _MAX_NAME_LENGTH:
        return None
    if name in (code.casefold() for code in pair.languages):
        return name
    ignored_words = _GENERIC_WORDS.union(*_ROLE_NAMES)
    words = [word for word in re.findall(r"[^\W_]+", name) if word not in ignored_words]
    if not words:
        return None
    if (code := _get_language_names(pair).get(words[0])) and (len(words) == 1 or "(" in name):
        qualified_code = "-".join(dict.fromkeys([code, *words[1:]]))
        return qualified_code if _CODE.fullmatch(qualified_code) and get_base_language(qualified_code) else code
    code = "-".join(words)
    is_code = _CODE.fullmatch(code) and get_base_language(code) and not re.search(r"\b[a-z]{2,3} \w", name)
    return code if is_code else None


@cache
def _get_language_names(pair: LangPair) -> dict[str, str]:
    """Map the names of languages, in English and in the languages of `pair`, to their two-letter codes."""
    locales = [code for code in ("en", *map(get_base_language, pair.languages)) if code and localedata.exists(code)]
    return {
        name.casefold(): code for locale in locales for code, name in Locale(locale).languages.items() if len(code) == 2
    }
