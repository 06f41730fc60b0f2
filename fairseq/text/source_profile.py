"""Statistics of the source-side training text, which a checkpoint stores."""

from dataclasses import dataclass
from typing import Annotated

from fairseq.utils.serialization import Key

ASSUMED_LENGTH = 128  # the default for `SourceProfile.length`, if a checkpoint has no profile


@dataclass(frozen=True)
class SourceProfile:
    """The statistics of one language."""

    length: Annotated[int, Key("length")]  # in tokens, the 99th percentile of the lines
    has_paragraphs: Annotated[bool, Key("has_paragraphs")]  # whether many lines contain several sentences
    # The characters that are encoded with byte fallback, and are frequent enough to be learned.
    byte_characters: Annotated[str, Key("byte_characters")]
