"""The sentence pairs of several files and directions, with one global index."""

import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairseq.data.examples import Examples, Framing, SynthesisMethod
from fairseq.data.indexed import IndexedSentences
from fairseq.data.routed_pair import RoutedPair
from fairseq.errors import UserError, format_list
from fairseq.utils.ragged import compute_offsets

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Bitext:
    lang_pair: RoutedPair
    framing: Framing
    source: IndexedSentences
    target: IndexedSentences
    synthesis_method: SynthesisMethod | None = None  # if set, both sides are the same monolingual text


@dataclass(frozen=True)
class LengthLimits:
    """The maximum lengths that the model and the batch size allow, including special tokens."""

    source: int
    target: int
    skip: bool  # whether a longer sentence is skipped instead of raising UserError


def check_length_limit(lengths: np.ndarray, limit: int, skip: bool, name: object, first_line: int = 1) -> np.ndarray:
    """Return a mask of the `lengths` within `limit`. The others raise UserError or, with `skip`, are logged."""
    overlong_indices = np.flatnonzero(lengths > limit)
    if len(overlong_indices) and not skip:
        index = overlong_indices[0]
        raise UserError(
            f"{name}, line {index + first_line}: {lengths[index]} tokens, where the limit is {limit}; "
            "shorten it, or skip such lines with --skip-invalid-size-inputs-valid-test"
        )
    if len(overlong_indices):
        lines = format_list(overlong_indices[:10] + first_line) + (", ..." if len(overlong_indices) > 10 else "")
        logger.warning(f"{name}: skipping {len(overlong_indices)} of more than {limit} tokens: line {lines}")
    return lengths <= limit


class Corpus:
    def __init__(self, bitexts: Sequence[Bitext], limits: LengthLimits) -> None:
        self.bitexts = bitexts
        self.offsets = compute_offsets(np.array([len(bitext.source) for bitext in bitexts]))
        sources = [bitext.source.lengths + bitext.framing.added_source_length for bitext in bitexts]
        targets = [bitext.target.lengths + bitext.framing.added_target_length for bitext in bitexts]
        self.source_lengths, self.target_lengths = np.concatenate(sources), np.concatenate(targets)
        indices_by_pair: dict[RoutedPair, list[np.ndarray]] = {}
        for bitext, offset, source, target in zip(bitexts, self.offsets, sources, targets, strict=True):
            fits = check_length_limit(source, limits.source, limits.skip, bitext.source.path)
            fits &= check_length_limit(target, limits.target, limits.skip, bitext.target.path)
            indices_by_pair.setdefault(bitext.lang_pair, []).append(np.flatnonzero(fits) + offset)
        # For each direction, the indices of its sentence pairs within `limits`.
        self.indices = {pair: np.concatenate(indices) for pair, indices in indices_by_pair.items()}
        for pair, indices in self.indices.items():
            if not len(indices):
                raise UserError(
                    f"{pair} has no sentence within the length limit of {min(limits.source, limits.target)}"
                )

    def get_sizes(self, indices: np.ndarray) -> np.ndarray:
        """Return each sentence pair's cost against --max-tokens."""
        return np.maximum(self.source_lengths[indices], self.target_lengths[indices])

    def _find_bitext_indices(self, indices: np.ndarray) -> np.ndarray:
        return self.offsets.searchsorted(indices, "right") - 1

    def get_pairs(self, indices: np.ndarray) -> tuple[RoutedPair, ...]:
        return tuple(
            dict.fromkeys(
                self.bitexts[bitext_index].lang_pair for bitext_index in np.unique(self._find_bitext_indices(indices))
            )
        )

    def get_examples(self, indices: np.ndarray) -> list[Examples]:
        bitext_indices = self._find_bitext_indices(indices)
        groups = []
        for bitext_index in np.unique(bitext_indices):
            bitext, lines = (
                self.bitexts[bitext_index],
                indices[bitext_indices == bitext_index] - self.offsets[bitext_index],
            )
            source, target = bitext.source.take(lines), bitext.target.take(lines)
            if not bitext.synthesis_method:
                source, target = bitext.framing.frame_source(source), bitext.framing.frame_target(target)
            groups.append(
                Examples(bitext.lang_pair, source, target, bitext.framing.decoder_start, bitext.synthesis_method)
            )
        return groups

    def compute_fingerprint(self) -> int:
        """Hash the directions, lengths and first tokens, which avoids reading all of a large corpus."""
        digest = zlib.crc32(self.target_lengths.tobytes(), zlib.crc32(self.source_lengths.tobytes()))
        for bitext in self.bitexts:
            for content in (
                str(bitext.lang_pair).encode(),
                bitext.source.tokens[:50_000],
                bitext.target.tokens[:50_000],
            ):
                digest = zlib.crc32(bytes(content), digest)
        return digest
