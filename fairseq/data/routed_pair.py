"""The value that layers receive as `lang_pair`: a pair of languages, and the adapters that its rows pass through."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from fairseq.config.lang_pair import LangPair


class AdapterSegment(NamedTuple):
    """Adjacent rows of a batch, and the adapters that they pass through, in order."""

    adapters: tuple[str, ...]
    row_count: int = 0  # set only if the batch has several segments


@dataclass(frozen=True)
class RoutedPair:
    """All fields are compared, so two domains of one pair are different keys."""

    source: str
    target: str
    encoder_segments: tuple[AdapterSegment, ...]
    decoder_segments: tuple[AdapterSegment, ...]
    # A language token that the source's embedding table lacks: its language, and its row in that language's table.
    external_language_token: tuple[str, int] | None = None
    # For the encoder and the decoder: `PackedAdapter`s, which are not part of the model and apply after the named ones.
    packed_adapters: tuple[tuple[Any, ...], tuple[Any, ...]] = ((), ())
    extension: Any = None  # a `ModelExtension`, whose copy of the model runs this direction

    @classmethod
    def from_languages(cls, source: str, target: str) -> Self:
        """Route each side through the adapter of its language, where a layer has one."""
        return cls(source, target, (AdapterSegment((source,)),), (AdapterSegment((target,)),))

    def __str__(self) -> str:
        return str(self.pair)

    @property
    def pair(self) -> LangPair:
        return LangPair(self.source, self.target)

    @property
    def languages(self) -> tuple[str, str]:
        return self.source, self.target

    @property
    def adapters(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The adapter names in the encoder and in the decoder, for a batch of one direction."""
        return self.encoder_segments[0].adapters, self.decoder_segments[0].adapters
