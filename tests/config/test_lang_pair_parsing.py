"""Parsing language pairs whose codes contain hyphens or underscores."""

from itertools import product

import pytest

from fairseq.config.lang_pair import LangPair
from fairseq.errors import UserError


def test_hyphen_and_colon_separate_any_two_codes():
    codes = ["to", "de", "pt-BR", "zh-Hans-CN", "es-419", "deu_Latn", "src"]
    for source, target in product(codes, repeat=2):
        assert LangPair.parse(f"{source}-{target}") == LangPair(source, target)
        assert LangPair.parse(f"{source}:{target}") == LangPair(source, target)


def test_ambiguous_pair_requires_a_colon():
    assert LangPair.parse("zh-tw:en") == LangPair("zh-tw", "en")
    with pytest.raises(UserError, match="zh-tw:en"):
        LangPair.parse("zh-tw-en")
