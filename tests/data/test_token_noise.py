"""Random deletion and replacement of tokens."""

import numpy as np
import pytest

from fairseq.data import noise
from fairseq.text.dictionary import EOS
from fairseq.utils.ragged import Ragged


def test_noise_matches_expected_rates_and_preserves_eos():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 20, 3000)
    clean = Ragged(np.arange(lengths.sum()) + 10, lengths).replace_last_token(EOS)  # token ids are unique
    assert noise.add_denoising_noise(clean, 0, rng) is clean

    noisy = noise.add_denoising_noise(clean, 0.3, rng)
    retained_count = replaced_count = 0
    for clean_sentence, noisy_sentence in zip(clean.to_arrays(), noisy.to_arrays(), strict=True):
        assert noisy_sentence[-1] == EOS
        assert EOS not in noisy_sentence[:-1]
        is_retained = np.isin(noisy_sentence[:-1], clean_sentence)
        retained_count += is_retained.sum()
        replaced_count += (~is_retained).sum()
    token_count = lengths.sum() - len(lengths)  # excluding EOS
    assert retained_count / token_count == pytest.approx(0.7, abs=0.01)
    assert replaced_count / token_count == pytest.approx(0.15, abs=0.01)
