"""Tokenizer definitions and byte-level decoding, compared with the tokenizers library (0.23)."""

import json
import random

import pytest
import tokenizers
from helpers import write_lines

from fairseq.errors import UserError
from fairseq.text import byte_level
from fairseq.text.json_tokenizer import JsonTokenizer, serialize_definition
from fairseq.text.word_pieces import WordPieceTokenizer


@pytest.fixture
def vocabulary_path(tmp_path):
    vocabulary = {"\u0120a": 3, "a": 0, "\u0120": 2, "b": 1, "ab": 4}
    return write_lines(tmp_path / "vocab.json", [json.dumps(vocabulary)])


@pytest.fixture
def merges_path(tmp_path):
    return write_lines(tmp_path / "merges.txt", ["#version: 0.2", "\u0120 a", "a b"])


def test_serialized_bpe_definition_matches_tokenizers_library(vocabulary_path, merges_path):
    """Existing data-bins store exactly these bytes."""
    reference = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocabulary_path), str(merges_path)))
    reference.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    definition = serialize_definition(byte_level.read_definition(vocabulary_path, merges_path))
    assert definition == reference.to_str().encode()
    assert JsonTokenizer(definition).encode(["ab ab", ""]) == ["ab \u0120a b", ""]


def test_byte_level_decoding_matches_tokenizers_library():
    rng = random.Random(0)
    decoder = tokenizers.decoders.ByteLevel()
    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "\u4e2d"]
    for _ in range(2000):
        subwords = ["".join(rng.choices(alphabet, k=rng.randint(1, 3))) for _ in range(3)]
        assert byte_level.decode_subwords(subwords) == decoder.decode(subwords)


def test_word_pieces_split_at_ascii_symbols_and_unicode_punctuation():
    tokenizer = WordPieceTokenizer(["[UNK]", "a", "$", "^", "\u061d"], False, None, True)
    assert tokenizer.encode(["a$a^a\u061da a\u20aca"]) == ["a $ a ^ a \u061d a [UNK]"]


def test_unknown_definition_version_is_rejected():
    with pytest.raises(UserError, match="cannot load the tokenizer"):
        JsonTokenizer(b'{"version": "9.0"}')


def test_malformed_merge_is_rejected(vocabulary_path, merges_path):
    write_lines(merges_path, ["a b", "a"])
    with pytest.raises(UserError, match="line 2 is not a merge"):
        byte_level.read_definition(vocabulary_path, merges_path)


def test_non_integer_token_id_is_rejected(vocabulary_path, merges_path):
    write_lines(vocabulary_path, ['{"a": "b"}'])
    with pytest.raises(UserError, match="integer id"):
        byte_level.read_definition(vocabulary_path, merges_path)
