"""Matching a language code to a model's or a file's code for the same language, as `en` to `eng_Latn` or `EN-US`."""

from collections.abc import Collection, Iterable
from functools import cache, lru_cache
from typing import Any


def find_equivalent_code(code: str, known_codes: Collection[str]) -> str | None:
    """Return the unique entry of `known_codes` that matches the language, script and region subtags in `code`."""
    if code in known_codes:
        return code
    if not (subtags := _parse_subtags(code)):
        return None
    matches = [known_code for known_code in known_codes if subtags.items() <= _parse_subtags(known_code).items()]
    if len(matches) > 1:  # `fa` is pes_Arab, and not prs_Arab, which is fa-AF
        matches = [match for match in matches if "territory" not in _parse_subtags(match)]
    return matches[0] if len(matches) == 1 else None


def find_model_code(code: str, known_codes: Collection[str]) -> str | None:
    """Like `find_equivalent_code`, but a region that `known_codes` do not distinguish is ignored: `en-US` is `en`."""
    if equivalent_code := find_equivalent_code(code, known_codes):
        return equivalent_code
    matches = find_matching_codes(code, known_codes)
    return matches[0] if len(matches) == 1 else None


def is_same_language(requested_code: str, code: str) -> bool:
    """Whether `code` has the language of `requested_code`, and contradicts neither its script nor its region."""
    requested, subtags = _parse_subtags(requested_code), _parse_subtags(code)
    if "language" not in requested or "language" not in subtags:
        return requested_code.casefold() == code.casefold()
    if requested["language"] != subtags["language"] and {requested["language"], subtags["language"]} != {"no", "nb"}:
        return False
    if "territory" in requested and subtags.get("territory") not in (None, "XX", requested["territory"]):
        return False
    return not requested.keys() & {"script", "territory"} or infer_script(requested_code) == infer_script(code)


def find_matching_codes(requested_code: str, codes: Iterable[str]) -> list[str]:
    """Return the entries of `codes` for `requested_code`. Exact matches exclude the others: `fr` excludes `fr-CA`.

    More than one result means that the choice is ambiguous.
    """
    matches = [code for code in dict.fromkeys(codes) if is_same_language(requested_code, code)]
    territory = _parse_subtags(requested_code).get("territory")
    matches = [code for code in matches if _parse_subtags(code).get("territory") == territory] or matches
    return [code for code in matches if _parse_subtags(code) == _parse_subtags(requested_code)] or matches


def get_base_language(code: str) -> str | None:
    """Return the shortest code of the language, as `en` for `eng_Latn`, or None if `code` is not a BCP 47 tag."""
    return _parse_subtags(code).get("language")


def format_language_tag(code: str) -> str:
    """Return `code` as a document's language attribute has it: `de` for `deu_Latn`, and `pt-BR` for `pt_br`."""
    import langcodes

    return langcodes.standardize_tag(code, macro=True) if _parse_subtags(code) else code


@cache
def infer_script(code: str) -> str | None:
    """Return the script that `code` names or implies, as `Hant` for `zh-TW`."""
    import langcodes

    return langcodes.Language.make(**subtags).maximize().script if (subtags := _parse_subtags(code)) else None


@lru_cache(maxsize=4096)
def _parse_subtags(code: str) -> dict[str, Any]:
    """Return the normalized subtags of `code`, or an empty dict if it is not a BCP 47 tag."""
    import langcodes

    return langcodes.Language.get(code).prefer_macrolanguage().to_dict() if langcodes.tag_is_valid(code) else {}
