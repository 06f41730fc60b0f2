"""BERT's WordPiece tokenizer, its serialization, and detokenization of its output."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated

from fairseq.errors import UserError
from fairseq.text.added_tokens import read_added_tokens
from fairseq.text.dictionary import Dictionary
from fairseq.text.json_tokenizer import JsonTokenizer, create_definition, serialize_definition
from fairseq.text.tokenizer_config import read_tokenizer_settings
from fairseq.utils.pretrained_files import PretrainedFiles, read_json
from fairseq.utils.serialization import Key, from_record, to_record
from fairseq.utils.text_files import read_lines

# BERT splits at every punctuation mark. Moses reattaches most marks, but not those inside words or numbers.
_WORD_INTERNAL_PUNCTUATION = re.compile(
    r"(?<=\w) ([-/]) (?=\w)|(?<=\d) ([.,:]) (?=\d)|(?<=\w) (['\u2019]) (?=(?:s|t|d|m|re|ve|ll)\b)"
)
# Split at whitespace and around each punctuation mark. The library's BertPreTokenizer does that too, but before 1.0
# its Unicode table lacks marks such as U+061D, so its ids depend on the release.
_PUNCTUATION = {"Regex": r"[\p{P}$+<=>^`|~]"}
_PRE_TOKENIZER = {
    "type": "Sequence",
    "pretokenizers": [
        {"type": "WhitespaceSplit"},
        {"type": "Split", "pattern": _PUNCTUATION, "behavior": "Isolated", "invert": False},
    ],
}


@dataclass(frozen=True)
class WordPieceTokenizer:
    """The vocabulary and tokenizer settings of one BERT model."""

    symbols: Annotated[list[str], Key("symbols")]
    lowercase: Annotated[bool, Key("lowercase")]
    strip_accents: Annotated[bool | None, Key("strip_accents")]
    splits_chinese: Annotated[bool, Key("splits_chinese")]
    # A subset of `symbols` that is also matched inside words.
    added_tokens: Annotated[list[str], Key("added_tokens")] = field(default_factory=list)

    @classmethod
    def from_pretrained(cls, bert: PretrainedFiles) -> "WordPieceTokenizer":
        settings = read_tokenizer_settings(bert, read_json(bert.get_file("config.json")))
        path, json_path = bert.get_file("vocab.txt", "tokenizer.json"), bert.find_file("tokenizer.json")
        definition = read_json(json_path) if json_path else {}
        if path.suffix == ".txt":
            symbols = list(read_lines(path))
        else:
            ids = definition.get("model", {}).get("vocab", {})
            symbols = sorted(ids, key=ids.__getitem__) if isinstance(ids, dict) else []
        Dictionary.from_bert(symbols, path)
        added_tokens = [token for token in read_added_tokens(bert, settings, definition) if token.occurs_in_text]
        for token in added_tokens:
            if token.id == len(symbols):
                symbols.append(token.content)
            if symbols[token.id : token.id + 1] != [token.content]:
                raise UserError(
                    f"{bert.name}: the added token {token.content} has id {token.id}, which {path.name} contradicts"
                )
        # If do_lower_case is unset, infer it from the vocabulary.
        has_capitals = any(symbol.istitle() and symbol.isascii() and symbol.isalpha() for symbol in symbols)
        lowercase = settings.get("do_lower_case", not has_capitals)
        strip_accents, splits_chinese = settings.get("strip_accents"), settings.get("tokenize_chinese_chars", True)
        return cls(symbols, lowercase, strip_accents, splits_chinese, [token.content for token in added_tokens])

    @cached_property
    def _tokenizer(self) -> JsonTokenizer:
        """It defines no special tokens, so `[SEP]` in the input is tokenized as text."""
        model = {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {symbol: index for index, symbol in enumerate(self.symbols)},
        }
        normalizer = {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": self.splits_chinese,
            "strip_accents": self.strip_accents,
            "lowercase": self.lowercase,
        }
        match_settings = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": True, "special": False}
        added_tokens = [
            {"id": self.symbols.index(token), "content": token, **match_settings} for token in self.added_tokens
        ]
        definition = create_definition(model, _PRE_TOKENIZER, normalizer) | {"added_tokens": added_tokens}
        return JsonTokenizer(serialize_definition(definition), self.symbols)

    def encode(self, lines: Sequence[str]) -> list[str]:
        return self._tokenizer.encode(lines)


def serialize_tokenizers(by_language: Mapping[str, WordPieceTokenizer]) -> bytes:
    """Return `TextPipeline.subword_model`. Stored bytes are compared, so an empty `added_tokens` is omitted."""
    settings = {
        language: {name: value for name, value in to_record(by_language[language]).items() if value != []}
        for language in sorted(by_language)
    }
    return json.dumps(settings).encode()


def deserialize_tokenizers(model: bytes) -> dict[str, WordPieceTokenizer]:
    return {language: from_record(WordPieceTokenizer, settings) for language, settings in json.loads(model).items()}


def assign_tokenizers(
    languages: Sequence[str], source: WordPieceTokenizer, target: WordPieceTokenizer
) -> dict[str, WordPieceTokenizer]:
    if languages[0] == languages[1] and source != target:
        raise UserError(f"{languages[0]} cannot have two vocabularies: use different source and target codes")
    return dict(zip(languages, (source, target), strict=True))


def join_word_internal_punctuation(words: str) -> str:
    return _WORD_INTERNAL_PUNCTUATION.sub(lambda match: match[0].strip(), words)
