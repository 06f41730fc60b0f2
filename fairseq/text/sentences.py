"""Splitting a line into sentences and clauses, and joining their translations."""

import re
from collections.abc import Iterator
from functools import cache

import regex

from fairseq.text.characters import MARKERS, NON_WORD, QUOTES, TERMINATORS, has_words, is_unspaced
from fairseq.text.pipeline import get_primary_code
from fairseq.text.placeholders import MARKER

_UNSPACED_LANGUAGES = {"zh", "ja", "yue"}

# The languages that write an ordinal as `19.`, and those of them in which a capital letter often follows it.
_DOTTED_ORDINALS = set("bs cs da de et eu fi fo hr hu is lb lv nb nn no pl sk sl sr tr".split())
_CAPITALS_AFTER_ORDINALS = {"de", "lb", "hu", "tr"}
# Abbreviations that never end a sentence, and that sentencex lacks in some languages.
_ABBREVIATIONS = set(
    """Mr Mrs Ms Dr Dra Prof St Mme Mlle MM Mgr Sr Sra Srta Dott Ing Hr Fr Dhr Mevr Av Avda Vol
    pí kpt vs cf approx incl bzw bspw ggf vgl inkl evtl einschl""".split()
)
# German nouns that a cardinal follows, so that the period in `Gleis 12.` ends a sentence.
_NUMBERED_NOUN = regex.compile(
    r"(?r)\b(?:Gleis|Bahnsteig|Linie|Seite|Zeile|Kapitel|Absatz|Zimmer|Raum|Platz|Rang|Stufe|Nummer|Nr\.) \d+$"
)
# Words that indicate a sentence start after a period that may also end an initial or an ordinal.
_SENTENCE_STARTERS = {
    language: set(words.split())
    for language, words in {
        "de": "Der Die Das Den Dem Ein Eine Er Sie Es Ich Wir Du Ihr Man Dann Danach Da Dort Dies Diese Dieser Aber "
        "Doch Und Im In Am Auf Bei Mit Nach Als Wenn Wie Was Wer Heute Jetzt Auch Sein Seine Ihre Hier So "
        "Nun Denn Deshalb Leider Trotzdem Außerdem Später Gestern Bitte Noch Nur Nicht Alle Mein Meine Unser Unsere "
        "Zum Zur Vor Von Für Aus Um Seit Weil Warum Wo",
        "en": "The A An This That These It He She They We You I There Then But And In If When What",
        "es": "El La Los Las Un Una Este Esta Es Él Ella Pero En Si",
        "fr": "Il Elle Ils Elles Je Nous Vous On Ce Cette Cela Les Un Une Mais Et En Dans Si",
    }.items()
}

_CLOSERS = rf"\p{{Pe}}{QUOTES}"
_SEPARATORS = r"\p{So}|•"  # used as terminators, as in chat messages and titles
_FOOTNOTE_MARK = r"\[\d{1,3}\]|[¹²³⁰⁴-⁹]"
# A superset of the terminators and separators, which is much faster to search for.
_INNER_MARK = re.compile("[.!?|¦©®°\u0250-\U0010ffff].")
# Terminators with their closing marks, some preceded by a space in French, and with attached emoji, footnote
# marks and closing markup.
_BOUNDARY = regex.compile(
    rf"(?P<terminator>[{TERMINATORS}]++|(?P<separator>[{_SEPARATORS}]))"
    rf"(?P<closers>(?:[{_CLOSERS}]| [»›”“\"')](?= |$))*+)"
    rf"(?:[\p{{So}}\p{{Sk}}\ufe0f\u200d*_]|{_FOOTNOTE_MARK}|</\w+>)*+(?P<space> ?)"
)
_ENCLOSING_MARK = regex.compile(rf"[\p{{Ps}}\p{{Pe}}]|(?<!\w)[{QUOTES}]|[{QUOTES}](?!\w)")
_LAST_WORD, _NEXT_WORD = regex.compile(r"(?r)\w*$"), regex.compile(rf"[^\w{MARKERS}]*+(\w*)")
_ORDINAL = regex.compile(r"(?r)(?:(?<![\d.,:])\d{1,3}|\b\d\d?\.\d\d?|\b[IVX]+)$")
_CONTEXT_LENGTH, _MAX_URL_LENGTH = 40, 200  # in characters

# Tokens without a letter, digit or currency sign, such as bullets; a list label, such as `2)`, `(a)` or `[3]`;
# and a quotation mark or bracket after them.
_LEADING_SYMBOLS = regex.compile(
    rf"^(?:[^\w\s\p{{Sc}}{MARKERS}]++ )*+(?:\(?(?:\d{{1,3}}\.?|[a-z])\) |\[\d{{1,3}}\] )?(?:[\p{{Ps}}{QUOTES}]++)?"
)
_TRAILING_SYMBOLS = regex.compile(rf"(?r)(?:{_FOOTNOTE_MARK}|</\w+>|[\W_])*$")
_SENTENCE_END = regex.compile(rf"[{TERMINATORS}]+")
_OPENERS = regex.compile(rf"(?:[\p{{Ps}}{QUOTES}] ?)+$")
_CLOSING_MARKS = regex.compile(rf"(?: ?[{_CLOSERS}])+")

_CLAUSE_BOUNDARIES = [re.compile(pattern) for pattern in (r"[;:؛] |[；：]| [-–—] ", r"[,،] |[，、]", " ", r"\w(?=\w)")]


@cache
def get_iso_code(language: str) -> str:
    """Return the shortest code of the macrolanguage, as `fa` for `pes_Arab`. For an unknown code, its first subtag."""
    import langcodes

    code = get_primary_code(language)
    return (langcodes.tag_is_valid(code) and langcodes.Language.get(code).prefer_macrolanguage().language) or code


def split_line(line: str, language: str) -> list[str]:
    """Split `line`, which has single spaces, into one or more sentences. The fallback rules are those of English."""
    text = line.replace(";", "?") if ";" in line and get_iso_code(language) == "el" else line  # Greek's question mark
    if not (first_mark := _INNER_MARK.search(text)):
        return [line]
    matches = [match for match in _BOUNDARY.finditer(text, first_mark.start()) if _is_candidate(match)]
    ends = list(_find_sentence_ends(text, matches, get_iso_code(language))) if matches else []
    return [line[start:end].strip() for start, end in zip([0, *ends], [*ends, len(line)], strict=True)]


def _find_sentence_ends(line: str, matches: list[regex.Match[str]], language: str) -> Iterator[int]:
    """sentencex proposes boundaries, since it knows each language's abbreviations, and `_is_boundary` decides."""
    proposed = _get_proposed_offsets(line, language)
    # It never splits inside quotation marks or brackets, so it is also run on the line without them.
    unquoted, mark_count = _ENCLOSING_MARK.subn(" ", line)
    proposed_inside = _get_proposed_offsets(unquoted, language) if mark_count else set()
    has_capitals = not line.islower()
    for match in matches:
        start, end = match.span()
        if not match["space"] and match["closers"].endswith(("“", "‘")):  # in Chinese, it opens the next sentence
            end -= 1
        offsets = range(start + 1, end + 1)
        is_proposed = not proposed.isdisjoint(offsets) or not (match["closers"] or proposed_inside.isdisjoint(offsets))
        if _is_boundary(match, is_proposed, language, has_capitals):
            yield end


def _is_candidate(match: regex.Match[str]) -> bool:
    """Return whether text follows this `_BOUNDARY` match, and it is not inside a number, URL or clause."""
    line, (start, end) = match.string, match.span()
    if end == len(line) or (line[end] in ",;:،，、" and (not match["space"] or line[end + 1 : end + 2] == " ")):
        return False
    if match["space"] or not match["terminator"].isascii():
        return True
    non_words = NON_WORD.finditer(line, max(start - _MAX_URL_LENGTH, 0), end + _MAX_URL_LENGTH)
    return not line[end].isdigit() and not any(other.start() <= start < other.end() for other in non_words)


def _is_boundary(match: regex.Match[str], is_proposed: bool, language: str, has_capitals: bool) -> bool:
    """Return whether this `_BOUNDARY` match ends a sentence."""
    line, terminator, closers = match.string, match["terminator"], match["closers"]
    before = line[max(match.start() - _CONTEXT_LENGTH, 0) : match.start()]
    last_word, next_word = _LAST_WORD.findall(before)[0], _NEXT_WORD.findall(line, match.end(), match.end() + 60)[0]
    is_starter = (next_word if has_capitals else next_word.capitalize()) in _SENTENCE_STARTERS.get(language, ())
    if match["separator"]:  # not in `I ❤ The Beatles`
        return has_capitals and is_starter and bool(match["space"]) and sum(map(has_words, before.split())) > 1
    if terminator[-1] not in ".!?…" or (terminator != "." and is_unspaced(next_word)):
        return not (closers and next_word.startswith(("と", "って")))  # Japanese's quotative particles
    if not match["space"] and not match[0].endswith(">"):
        return is_proposed and len(last_word) > 3 and not last_word.isupper() and next_word.istitle()
    is_lowercase = has_capitals and next_word[:1].islower()
    if terminator == "." and closers and next_word[:1].isupper():
        return len(last_word) != 1 or is_proposed or is_starter
    if terminator != "." or closers:
        return is_starter or not has_capitals or (is_proposed and not (closers and is_lowercase))
    if last_word in _ABBREVIATIONS or (not has_capitals and last_word.capitalize() in _ABBREVIATIONS):
        return False
    if is_starter or NON_WORD.match(line, match.end()) or MARKER.match(line, match.end()):
        return is_proposed or len(last_word) != 1
    if not is_proposed and (next_word[:1].isdigit() or next_word[:1].islower()):
        # sentencex expects an abbreviation there, but those are short, and tokenizers leave their period attached.
        return before.endswith(" ") or (len(last_word) > (4 if has_capitals else 3) and last_word.isalpha())
    if not is_proposed:  # many of its English abbreviations are also words, such as `me` and `ill`
        return (
            (language == "en" or last_word == "etc")
            and len(last_word) > 1
            and last_word.islower()
            and next_word.istitle()
        )
    if language in _DOTTED_ORDINALS and _ORDINAL.search(before) and not _NUMBERED_NOUN.search(before):
        return language not in _CAPITALS_AFTER_ORDINALS and next_word[:1].isupper()
    is_initial = len(last_word) == 1 and last_word.isalpha() and before[-2:-1] != "/"  # not km/h
    return not (is_initial or (is_lowercase and 0 < len(last_word) <= 3))


def _get_proposed_offsets(line: str, language: str) -> set[int]:
    """Return the offsets at which sentencex ends a sentence, excluding trailing whitespace."""
    import sentencex

    offsets, start = set(), 0
    for sentence in filter(None, map(str.strip, sentencex.segment(language, line))):
        start = line.find(sentence, start) + len(sentence)
        offsets.add(start)
    return offsets


def split_affixes(sentence: str) -> tuple[str, str, str]:
    """Return the leading symbols, the sentence body, and the symbols after its terminator.

    A quotation mark or bracket belongs to the body if its counterpart does. A `sentence` without words is all prefix.
    """
    start, end = len(_LEADING_SYMBOLS.findall(sentence)[0]), len(sentence)
    tail_start = end - len(_TRAILING_SYMBOLS.findall(sentence)[0])
    if terminator := _SENTENCE_END.search(sentence, max(tail_start, start)):
        end = terminator.end()
    opener, closer = _OPENERS.search(sentence, 0, start), _CLOSING_MARKS.match(sentence, end)
    is_unbalanced = (opener or closer) and len(_ENCLOSING_MARK.findall(sentence[start:end])) % 2 == 1
    if opener and (closer or is_unbalanced):
        start = opener.start()
    if closer and (opener or is_unbalanced):
        end = closer.end()
    if not has_words(sentence[start:end]):
        return sentence, "", ""
    return sentence[:start], sentence[start:end], sentence[end:]


def bisect_sentence(sentence: str) -> list[str]:
    """Split at the highest-priority boundary near the middle. Return `[sentence]` unless both halves have words."""
    length = len(sentence)
    for pattern in _CLAUSE_BOUNDARIES:
        ends = [match.end() for match in pattern.finditer(sentence, length // 5, length - length // 5)]
        if ends:
            end = min(ends, key=lambda offset: abs(2 * offset - length))
            halves = [sentence[:end].strip(), sentence[end:].strip()]
            is_inside_word = pattern is _CLAUSE_BOUNDARIES[-1] and not is_unspaced(sentence[end])
            if all(map(has_words, halves)) and not is_inside_word:
                return halves
    return [sentence]


def get_sentence_separator(language: str) -> str:
    return "" if get_iso_code(language) in _UNSPACED_LANGUAGES else " "


def join_sentences(sentences: list[str], language: str) -> str:
    return (get_sentence_separator(language) if len(sentences) > 1 else "").join(filter(None, sentences))
