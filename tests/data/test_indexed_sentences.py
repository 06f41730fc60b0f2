"""Writing and reading the .bin and .idx files of a data-bin."""

import random

import numpy as np
import pytest

from fairseq.data.indexed import IndexedSentences, write_sentences
from fairseq.errors import UserError
from fairseq.text.dictionary import EOS, SPECIAL_SYMBOLS, UNK, Dictionary
from fairseq.utils.ragged import Ragged


@pytest.mark.parametrize("vocab_size", [100, 65499, 65500, 300_000])
def test_binarized_sentences_round_trip(tmp_path, vocab_size):
    rng = np.random.default_rng(vocab_size)
    largest_id = vocab_size - 1
    sentences = [np.append(rng.integers(vocab_size, size=rng.integers(9)), largest_id) for _ in range(50)]
    write_sentences(tmp_path / "x", [Ragged.from_arrays(sentences[:7]), Ragged.from_arrays(sentences[7:])], vocab_size)
    indices = rng.permutation(50)
    actual = IndexedSentences.open(tmp_path / "x", vocab_size).take(indices).to_arrays()
    assert [sentence.tolist() for sentence in actual] == [sentences[index].tolist() for index in indices]


def test_corrupt_index_byte_is_rejected_or_has_no_effect(tmp_path):
    rng = random.Random(0)
    write_sentences(tmp_path / "x", [Dictionary(SPECIAL_SYMBOLS).encode(["a b", "", "c"])], 4)
    index_path = tmp_path / "x.idx"
    valid_content = index_path.read_bytes()
    for offset in range(len(valid_content)):
        corrupt_content = bytearray(valid_content)
        corrupt_content[offset] ^= rng.randint(1, 255)
        index_path.write_bytes(corrupt_content)
        try:
            tokens = IndexedSentences.open(tmp_path / "x", 4).take(np.arange(3)).tokens.tolist()
        except UserError as error:
            assert "damaged" in str(error)
        else:
            assert tokens == [UNK, UNK, EOS, EOS, UNK, EOS]
