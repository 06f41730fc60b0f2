"""A translation direction, and how it is spelled."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from fairseq.config.flags import parse_names
from fairseq.errors import UserError
from fairseq.utils.text_files import read_lines

SIDES = ("encoder", "decoder")

# Codes become parts of file names and tensor names.
_LANGUAGE = re.compile(r"\w[\w+@-]*")
# BCP 47 subtags that can only be a script or a region: the Hans of zh-Hans, the BR of pt-BR, the 419 of es-419.
_SUBTAG = re.compile(r"[A-Z][a-z]{3}|[A-Z]{2}|\d{3}")


def validate_language(code: str) -> str:
    if not _LANGUAGE.fullmatch(code):
        raise UserError(f"{code!r} cannot be a language code: use letters, digits, '_' and '-'")
    return code


@dataclass(frozen=True)
class LangPair:
    """A source and a target language code."""

    source: str
    target: str

    @classmethod
    def parse(cls, text: str) -> "LangPair":
        """`de-en` or `pt-BR-en`; with a colon, as in `zh-tw:en`, where hyphens alone would be ambiguous."""
        codes = text.split(":" if ":" in text else "-")
        if len(codes) > 2 and ":" not in text:
            parts, codes = codes[1:], codes[:1]
            for part in parts:
                if _SUBTAG.fullmatch(part):
                    codes[-1] += f"-{part}"
                else:
                    codes.append(part)
        if len(codes) != 2:
            raise UserError(f"cannot read {text!r} as a language pair: write de-en, or zh-tw:en if a code has a hyphen")
        return cls(validate_language(codes[0]), validate_language(codes[1]))

    def __str__(self) -> str:
        return f"{self.source}-{self.target}"

    @property
    def languages(self) -> tuple[str, str]:
        return self.source, self.target

    @property
    def reversed(self) -> "LangPair":
        return LangPair(self.target, self.source)


def parse_pairs(text: str) -> tuple[LangPair, ...]:
    """Parse --lang-pairs: a comma-separated list, or a file of such lists."""
    if os.path.isfile(text):  # unlike Path, this accepts a list too long to be a file name
        text = ",".join(read_lines(Path(text)))
    pairs = [LangPair.parse(item.strip()) for item in text.split(",") if item.strip()]
    if not pairs:
        raise UserError("--lang-pairs names no pair")
    return tuple(dict.fromkeys(pairs))


def parse_language_list(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(validate_language, parse_names(text))))
