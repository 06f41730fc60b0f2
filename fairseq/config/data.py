"""Flags that select data and describe its text."""

import os
from dataclasses import dataclass
from pathlib import Path

from fairseq.config.flags import ConfigSection, flag
from fairseq.config.lang_pair import LangPair, parse_pairs, validate_language
from fairseq.errors import UserError


@dataclass(frozen=True)
class DataConfig(ConfigSection):
    """Data"""

    data: str = flag(
        "",
        "the data-bin directory; several, joined by ':', are shards for epochs in turn",
        positional=True,
        separator=os.pathsep,
    )

    def require_directory(self) -> None:
        if not self.data.strip(os.pathsep):
            raise UserError("name the data-bin directory as the first argument")


@dataclass(frozen=True)
class DirectionConfig(ConfigSection):
    """Languages"""

    source_lang: str | None = flag(None, "the source language", aliases=["-s"], parse=validate_language)
    target_lang: str | None = flag(None, "the target language", aliases=["-t"], parse=validate_language)
    lang_pairs: tuple[LangPair, ...] = flag((), "directions, as in de-en,fa-en, or a file of them", parse=parse_pairs)


@dataclass(frozen=True)
class TextConfig(ConfigSection):
    """Text pipeline"""

    lowercase: bool = flag(False, "the model works on lower-cased text")
    tokenizer: str | None = flag(None, "how text is split into words", choices=["moses", "space"])
    moses_no_dash_splits: bool = flag(False, "Moses keeps hyphenated words whole")
    moses_no_escape: bool = flag(False, "Moses does not write &apos; and the like")
    bpe: str | None = flag(
        None, "how words are split into subwords", choices=["sentencepiece", "subword_nmt", "fastbpe"]
    )
    sentencepiece_model: Path | None = flag(None, "the model of --bpe sentencepiece")
    bpe_codes: Path | None = flag(None, "the codes of --bpe subword_nmt or fastbpe")
    bpe_separator: str = flag("@@", "the continuation marker of --bpe subword_nmt")


@dataclass(frozen=True)
class BatchConfig(ConfigSection):
    """Batches"""

    max_tokens: int | None = flag(None, "the maximum tokens in a batch, with padding (training: 4000)", at_least=1)
    batch_size: int | None = flag(None, "the maximum sentences in a batch", aliases=["--max-sentences"], at_least=1)
    required_batch_size_multiple: int = flag(8, "round a training batch down to a multiple of this", at_least=1)
    skip_invalid_size_inputs_valid_test: bool = flag(False, "skip over-long sentences instead of refusing them")

    def get_token_limit(self) -> int | None:
        """Return --max-tokens for training and validation, which need either that or --batch-size."""
        return self.max_tokens or (None if self.batch_size else 4000)
