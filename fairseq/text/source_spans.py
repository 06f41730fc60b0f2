"""Finding the spans of a sentence that a model cannot encode, which `span_restoration.py` copies to the output."""

import re
import unicodedata
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

import regex

from fairseq.text.characters import MARKERS, NON_WORD, QUOTES, TERMINATORS, UNSPACED_SCRIPTS, has_words, is_unspaced
from fairseq.text.dictionary import Dictionary
from fairseq.text.placeholders import MARKER
from fairseq.text.sentences import get_iso_code
from fairseq.text.span_restoration import Span
from fairseq.text.subwords import WORD_START, join_sentencepiece_subwords

_SPACED_WORD = rf"(?:(?![{UNSPACED_SCRIPTS}])[\p{{L}}\p{{N}}](?![\ufe0f\u20e3])[\p{{M}}\p{{Cf}}]*+)++"
# Adjacent markers, a handle or the like, a word or number, an ellipsis, or any other grapheme.
_ATOM = regex.compile(
    rf"[{MARKERS}]++|{NON_WORD.pattern}"
    rf"|{_SPACED_WORD}(?:(?:['’]|(?<=\d)[.,:](?=\d)){_SPACED_WORD})*+|\.{{2,}}|(?! )\X"
)
_PRETOKENIZED_ATOM = regex.compile(f"[{MARKERS}]+|[^{MARKERS}]+")
_TOKEN = re.compile(r"\S+")
_FORMAT_CHARACTERS = regex.compile(r"\p{Cf}+")
# Markers, arrows, shapes and emoji. No language changes them, so they are restored even if the vocabulary has them.
# U+2581 is excluded, since it marks word starts in subword-tokenized text.
_PICTOGRAPH = re.compile(
    f"[{MARKERS}\u2190-\u21ff\u2300-\u23ff\u2500-\u2580\u2582-\u27bf\u2900-\u2bff\ufe0f\ufffd\U0001f000-\U0001faff]"
)
_ELLIPSES, _CLOSING_QUOTES = ("..", "…"), tuple('"”“»«')
_QUOTE, _DOUBLE_QUOTE = regex.compile(rf"[{QUOTES}](?!\w)|(?<!\w)[{QUOTES}]"), regex.compile('["„“”«»]')
_QUOTED_SENTENCE = regex.compile('["„“”«»][^"„“”«»]*["„“”«»]')
_ELLIPSIS, _DASH = regex.compile(r"\.\.|…"), regex.compile(r"(?<!\S)\p{Pd}(?!\S)")
_FINAL_TERMINATOR = regex.compile(rf"[{TERMINATORS}]++(?=\W*+$)")
# Words that a model is likely to copy. One replaces each marker in its input.
_SUBSTITUTES = [f"{letter}{digit}" for letter in "XYZQ" for digit in range(1, 10)]
# For a marker that stands for a number. After a word, "X1 files" would be translated like "PDF files".
_NUMERIC_SUBSTITUTES = ["37", "43", "58", "64", "76", "82", "29", "93"]
_UNICODE_SCRIPTS = {"Hans": ["Han"], "Hant": ["Han"], "Jpan": ["Han", "Hiragana", "Katakana"], "Kore": ["Hangul"]}


def decode_byte_fallback(subwords: str) -> str:
    """Return the characters that `subwords` encodes with SentencePiece's byte fallback."""
    return join_sentencepiece_subwords(" ".join(subword for subword in subwords.split() if subword.startswith("<0x")))


def has_tracked_symbols(text: str) -> bool:
    """Return whether `SpanFinder.extract_spans` may find a span even if `text` has no unknown token."""
    return text.endswith(_ELLIPSES + _CLOSING_QUOTES) or (not text.isascii() and bool(_PICTOGRAPH.search(text)))


class SpanFinder:
    """Finds spans in the source sentences of one direction."""

    def __init__(
        self,
        encode_subwords: Callable[[Sequence[str]], list[str]],
        dictionary: Dictionary,
        language: str,
        byte_characters: str | None,
        is_pretokenized: bool,
    ) -> None:
        """`byte_characters` is from `SourceProfile`. With `is_pretokenized`, the pipeline splits only at spaces."""
        self._encode_subwords, self._dictionary, self._language = encode_subwords, dictionary, language
        self._byte_characters, self._is_pretokenized = byte_characters, is_pretokenized
        self._unknown_flags: dict[str, bool] = {}  # by token or atom
        self._known_words: set[str] = set()  # tokens that are known words, without tracked symbols

    def cache_unknown_tokens(self, tokens: Iterable[str]) -> None:
        """Cache whether each of `tokens` is unknown. One batched call is much faster than one call per token."""
        new_tokens = list(set(tokens).difference(self._unknown_flags))
        for token, subwords in zip(new_tokens, self._encode_subwords(new_tokens), strict=True):
            self._unknown_flags[token] = is_unknown = self._has_unknown_subwords(token, subwords)
            if token.isalpha() and not is_unknown and has_words(token):
                self._known_words.add(token)

    def extract_spans(
        self, text: str, may_have_unknown: bool = True, numeric_markers: Container[str] = ()
    ) -> tuple[str, list[Span]]:
        """Return the model's input, which is empty if all words are unknown, and the spans of `text` to restore."""
        spans: list[Span] = []
        kept_text, offset, has_known_word = "", 0, False
        substitutes = self._generate_substitutes(text, _SUBSTITUTES)
        numbers = chain(self._generate_substitutes(text, _NUMERIC_SUBSTITUTES), substitutes)
        for token in _TOKEN.finditer(text):
            if token[0] in self._known_words:
                has_known_word = True
                continue
            is_unknown = may_have_unknown and self._is_unknown(token[0])
            if not is_unknown and not has_tracked_symbols(token[0]) and not _DOUBLE_QUOTE.search(token[0]):
                has_known_word = has_known_word or has_words(token[0])
                continue
            for atom in (_PRETOKENIZED_ATOM if self._is_pretokenized else _ATOM).finditer(text, *token.span()):
                start, end = atom.span()
                if MARKER.match(atom[0]):
                    substitute = next(numbers if atom[0][0] in numeric_markers else substitutes, "")
                    spans.append(Span(start, end, is_word=True, substitute=substitute))
                    kept_text += text[offset:start]
                    kept_text = _append_substitute(kept_text, substitute, text[end : end + 1])
                    offset = end
                    continue
                replacement, span = self._classify_atom(text, start, end, is_unknown and self._is_unknown(atom[0]))
                has_known_word = has_known_word or ((span is None or span.is_optional) and has_words(replacement))
                kept_text += text[offset:start]
                kept_text = (
                    kept_text + replacement if replacement else _adjust_trailing_space(kept_text, text[end : end + 1])
                )
                offset = end
                if span and spans and _continues_word(spans[-1], span):
                    spans[-1] = spans[-1]._replace(end=end, is_optional=False)
                elif span:
                    spans.append(span)
        return " ".join((kept_text + text[offset:]).split()) if has_known_word else "", spans

    def _generate_substitutes(self, text: str, words: Iterable[str]) -> Iterator[str]:
        """Yield the `words` that the vocabulary has and that `text` does not contain."""
        upper_text = text.upper()
        yield from (word for word in words if word not in upper_text and not self._is_unknown(word))

    def _classify_atom(self, text: str, start: int, end: int, is_unknown: bool) -> tuple[str, Span | None]:
        """Return the model's input for the atom `text[start:end]`, and its span if it must be restored."""
        atom, span = text[start:end], Span(start, end)
        is_final = bool(_FINAL_TERMINATOR.match(text, start))
        if atom != '"' and _DOUBLE_QUOTE.fullmatch(atom):  # all or none are replaced, so that they keep their order
            is_unknown = any(map(self._is_unknown, _DOUBLE_QUOTE.findall(text)))
        if not is_unknown:
            if is_final and atom.endswith(_ELLIPSES):
                return atom, span._replace(placeholder=_FINAL_TERMINATOR, equivalent=_ELLIPSIS)
            if text.endswith(_CLOSING_QUOTES) and _DOUBLE_QUOTE.fullmatch(atom):
                return atom, span._replace(equivalent=_QUOTE)
            return atom, span if _PICTOGRAPH.search(atom) else None
        normalized = unicodedata.normalize("NFC", _FORMAT_CHARACTERS.sub("", atom))
        if not normalized:  # such as a direction mark, which belongs to the source's script
            return "", None
        if any(map(str.isalnum, atom)) if self._is_pretokenized else atom[0].isalnum() and not _PICTOGRAPH.search(atom):
            if not self._is_unknown(normalized := normalized.replace("’", "'")):
                return normalized, None
            if not self._is_pretokenized and atom.istitle() and not self._is_unknown(normalized.lower()):
                return atom, span._replace(is_word=True, is_optional=True)  # only a rare capital is missing
            is_partly_known = not self._dictionary.subword_style or not all(map(self._is_unknown, normalized))
            # From a partly unknown number, a model would generate a different number.
            is_encodable = self._is_pretokenized or (is_partly_known and has_words(atom))
            return atom if is_encodable else "", span._replace(is_word=True)
        # Quotation marks around the whole text need no placeholder, since their positions are known.
        is_inner_quote = _DOUBLE_QUOTE.fullmatch(atom) and '"' not in text and not _QUOTED_SENTENCE.fullmatch(text)
        for pattern, is_match, substitute in (
            (_FINAL_TERMINATOR, is_final, "."),
            (_DOUBLE_QUOTE, is_inner_quote, '"'),
            (_DASH, _DASH.match(text, start), "-"),
        ):
            if is_match and not self._is_unknown(substitute):
                return substitute, span._replace(placeholder=pattern)
        return "", span

    def _is_unknown(self, text: str) -> bool:
        if text not in self._unknown_flags:
            self.cache_unknown_tokens([text])
        return self._unknown_flags[text]

    def _has_unknown_subwords(self, text: str, subwords: str) -> bool:
        if WORD_START in text and not self._is_pretokenized:  # SentencePiece would treat it as a space
            return True
        unknown_id = self._dictionary.specials.unk
        if unknown_id in [self._dictionary.ids.get(subword, unknown_id) for subword in subwords.split()]:
            return True
        return (
            "<0x" in subwords
            and not self._is_pretokenized
            and not self._learned_bytes.fullmatch(decode_byte_fallback(subwords))
        )

    @cached_property
    def _learned_bytes(self) -> regex.Pattern[str]:
        """Matches the characters whose byte-fallback encoding the model was trained on."""
        if self._byte_characters is not None:
            return regex.compile(f"[ {regex.escape(self._byte_characters, special_only=False)}]*")
        import langcodes

        # Without a source profile, assume that the training data covered the language's script.
        code = get_iso_code(self._language)
        script = (langcodes.tag_is_valid(code) and langcodes.Language.get(code).maximize().script) or "Latn"
        scripts = "".join(rf"\p{{Script_Extensions={name}}}" for name in _UNICODE_SCRIPTS.get(script, [script]))
        return regex.compile(f"[ {scripts}]*")


def _continues_word(previous: Span, span: Span) -> bool:
    return previous.is_word and span.is_word and previous.end == span.start and previous.substitute is None


def _append_substitute(before: str, substitute: str, next_character: str) -> str:
    """Return `before` followed by `substitute` as a separate word."""
    if not substitute:
        return _adjust_trailing_space(before, next_character)
    return before + " " * before[-1:].isalnum() + substitute + " " * next_character.isalnum()


def _adjust_trailing_space(before: str, next_character: str) -> str:
    """Return `before`, which precedes a removed atom, with the usual spacing before `next_character`."""
    if next_character in tuple(".,;:!?)"):
        return before.rstrip()
    if before[-1:].isalnum() and next_character.isalnum() and not is_unspaced(next_character):
        return before + " "
    return before
