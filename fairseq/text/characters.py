"""Character classes and patterns (`regex` syntax) for sentence splitting, span restoration and scoring."""

import re

import regex

# The scripts that write no space between words, as the content of a character class.
UNSPACED_SCRIPTS = "".join(
    rf"\p{{Script={script}}}"
    for script in "Han Hiragana Katakana Thai Lao Khmer Myanmar Tibetan Yi Tai_Tham Tai_Le New_Tai_Lue Tai_Viet".split()
)
QUOTES = r"""\p{Pi}\p{Pf}„‚"'"""
TERMINATORS = r"\p{Sentence_Terminal}…\u17d4\u0f0d"  # with Khmer's and Tibetan's, which older Unicode tables lack
MARKERS = "\U000f0000-\U0010ffff"  # the private-use planes, with which `placeholders.py` masks text
_LATIN = r"\p{Latin}0-9_"  # not \w, which would match the words around an address in unspaced text
# A URL or an e-mail address.
ADDRESS = regex.compile(
    rf"(?<![{_LATIN}])(?:[A-Za-z][A-Za-z0-9+]{{1,15}}://|www\.)[!#-;=?-~{_LATIN}]*[{_LATIN}/=]"
    rf"|(?<![{_LATIN}.+-])[{_LATIN}.+-]++@[{_LATIN}-]+(?:\.[{_LATIN}-]+)+"
)
# An address, a handle or hashtag, a format field, a tag, an entity, an emoticon or a color code.
# They have letters, but are not words.
NON_WORD = regex.compile(
    rf"{ADDRESS.pattern}|(?<![\w@#&])[@#][A-Za-z_][{_LATIN}]*+|\{{[A-Za-z_]\w*\}}|(?<!\w)%(?:\d\$)?[sd]\b"
    r"""|</?[A-Za-z][\w:-]*(?: [\w:-]+="[^"<>]*")* ?/?>|&#?\w+;|(?<!\S)[:;]-?[DPp](?!\w)|\x1b\[[\d;]*m"""
)
_NON_WORD_PREFILTER = re.compile(r"[:;@#{%<\x1b]|www\.")  # a fast prefilter: every match of `NON_WORD` contains a match
_ASCII_WORD = re.compile(r"(?<![^ ])[A-Za-z]++(?:@@|,)? ")  # of the `NON_WORD` matches, only tags contain one
# Modifier letters, such as the tatweel, and letters in emoji presentation do not count.
_LETTER = regex.compile(r"[\p{Lu}\p{Ll}\p{Lt}\p{Lo}](?!\ufe0f)")
_UNSPACED = regex.compile(f"[{UNSPACED_SCRIPTS}]")


def is_unspaced(text: str) -> bool:
    """Return whether the first character of `text` is in one of `UNSPACED_SCRIPTS`."""
    return _UNSPACED.match(text) is not None


def count_visible_characters(text: str) -> int:
    """Return the length of `text` without its whitespace."""
    return sum(map(len, text.split()))


def has_words(text: str) -> bool:
    if "<" not in text and _ASCII_WORD.search(text):
        return True
    return _LETTER.search(NON_WORD.sub(" ", text) if _NON_WORD_PREFILTER.search(text) else text) is not None
