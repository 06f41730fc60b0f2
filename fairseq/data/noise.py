"""Input noise: masking (Ghazvininejad et al. 2019), and token deletion, replacement and shuffling."""

import zlib

import numpy as np
import torch

from fairseq.text.dictionary import Dictionary
from fairseq.utils.ragged import Ragged, compute_positions


def select_lowest(keys: np.ndarray, lengths: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return a token mask that selects, in sentence i, the `counts[i]` tokens with the lowest `keys`."""
    order, is_selected = np.lexsort((keys, np.arange(len(lengths)).repeat(lengths))), np.empty(len(keys), bool)
    is_selected[order] = compute_positions(lengths) < counts.repeat(lengths)
    return is_selected


def sample_mask(lengths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Select a uniformly distributed number of tokens in each sentence, from one to all."""
    return select_lowest(rng.random(lengths.sum()), lengths, rng.integers(1, lengths + 1))


def create_fixed_mask(sentences: Ragged) -> np.ndarray:
    """Like `sample_mask`, but seeded by each sentence's tokens, and so independent of batch, worker and epoch."""
    seeds = (zlib.crc32(tokens.tobytes()) for tokens in sentences.to_arrays())
    lengths_and_rngs = zip(sentences.lengths[:, None], map(np.random.default_rng, seeds), strict=True)
    return np.concatenate([sample_mask(length, rng) for length, rng in lengths_and_rngs])


def sample_span_mask(lengths: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Select one span per sentence, of `fraction` * length + 1 tokens. 20% are at the start, and 20% at the end."""
    span_lengths, draws = np.maximum(np.round(fraction * lengths), 1), rng.random(len(lengths))
    starts = np.floor(
        np.select([draws < 0.2, draws < 0.4], [0, 1], rng.random(len(lengths))) * (lengths - span_lengths)
    )
    offsets = compute_positions(lengths) - starts.repeat(lengths)
    return (offsets >= 0) & (offsets <= span_lengths.repeat(lengths))


def corrupt_tokens(
    sentences: Ragged, is_selected: np.ndarray, dictionary: Dictionary, rng: np.random.Generator
) -> Ragged:
    """As in BERT: 80% of the selected tokens become the mask token, 10% a random token, and 10% are unchanged."""
    draws, random_ids = rng.random(len(is_selected)), rng.choice(dictionary.non_special_ids, len(is_selected))
    replaced = np.select([draws < 0.8, draws < 0.9], [dictionary.mask, random_ids], sentences.tokens)
    return Ragged(np.where(is_selected, replaced, sentences.tokens), sentences.lengths)


def add_denoising_noise(sentences: Ragged, rate: float, rng: np.random.Generator) -> Ragged:
    """Apply the noise of Lample et al. (2018). Each sentence keeps its last token.

    A fraction `rate` / 2 of the tokens is dropped, and another `rate` / 2 is replaced by random tokens of the batch.
    Tokens also move by up to two positions.
    """
    if not rate:
        return sentences
    tokens, lengths = sentences
    positions, sentence_indices = compute_positions(lengths), np.arange(len(lengths)).repeat(lengths)
    is_ordinary = positions < lengths[sentence_indices] - 1
    draws = np.where(is_ordinary, rng.random(len(tokens)), 1)
    replacement_ids = rng.choice(tokens[is_ordinary] if is_ordinary.any() else tokens, len(tokens))
    order = np.lexsort((np.where(is_ordinary, positions + 3 * rng.random(len(tokens)), np.inf), sentence_indices))
    order = order[draws[order] >= rate / 2]
    return Ragged(np.where(draws < rate, replacement_ids, tokens)[order], np.bincount(sentence_indices[order]))


def create_batch_generator() -> np.random.Generator:
    """Return a generator seeded from torch's, which the trainer seeds for each batch."""
    return np.random.default_rng(int(torch.randint(1 << 62, ())))
