"""Sentence pairs on the host, and the special tokens that frame a direction's sentences."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from fairseq.data.routed_pair import RoutedPair
from fairseq.text.dictionary import EOS
from fairseq.utils.ragged import Ragged


class SynthesisMethod(Enum):
    """How sentence pairs are synthesized from monolingual text. Each value is the method's flag."""

    DENOISING = "--denoise"
    BACKTRANSLATION = "--backtranslate"
    DISTILLATION = "--distil"


@dataclass(frozen=True)
class Framing:
    """The ids of the special tokens that a direction adds to its sentences, by position."""

    source_first: int | None = None
    source_last: int | None = None  # replaces </s>
    decoder_start: int = EOS
    target_first: int | None = None  # predicted in training, and forced in search
    source_tag: int | None = None  # NLLB's tag for the origin of training data, after `source_first`
    source_end: int | None = None  # after </s>
    target_end: int | None = None  # after </s>; a search ends on it
    source_prompt: tuple[int, ...] = ()  # T5's task prefix, before all other tokens

    @property
    def source_offset(self) -> int:
        """The number of tokens before the first subword of a framed source."""
        return len(self.source_prompt) + (self.source_first is not None) + (self.source_tag is not None)

    @property
    def added_source_length(self) -> int:
        return self.source_offset + (self.source_end is not None)

    @property
    def added_target_length(self) -> int:
        return sum(token is not None for token in (self.target_first, self.target_end))

    @property
    def prefix(self) -> np.ndarray:
        """The forced prefix of every hypothesis."""
        return np.array([] if self.target_first is None else [self.target_first], np.int64)

    def frame_source(self, sentences: Ragged) -> Ragged:
        if self.source_last is not None:
            sentences = sentences.replace_last_token(self.source_last)
        if self.source_tag is not None:
            sentences = sentences.prepend_token(self.source_tag)
        if self.source_end is not None:
            sentences = sentences.append_token(self.source_end)
        if self.source_first is not None:
            sentences = sentences.prepend_token(self.source_first)
        for token in reversed(self.source_prompt):
            sentences = sentences.prepend_token(token)
        return sentences

    def frame_target(self, sentences: Ragged) -> Ragged:
        if self.target_end is not None:
            sentences = sentences.append_token(self.target_end)
        return sentences if self.target_first is None else sentences.prepend_token(self.target_first)


class Examples(NamedTuple):
    """Framed sentence pairs of one direction."""

    lang_pair: RoutedPair
    source: Ragged
    target: Ragged
    decoder_start: int
    synthesis_method: SynthesisMethod | None = None  # if set, both sides are the same unframed monolingual text


def join_examples(groups: Sequence[Examples]) -> tuple[Ragged, Ragged]:
    """Return the concatenated sources and the concatenated targets."""
    sources, targets = [group.source for group in groups], [group.target for group in groups]
    return Ragged.concatenate(sources), Ragged.concatenate(targets)
