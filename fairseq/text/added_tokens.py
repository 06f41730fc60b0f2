"""Reading the tokens that were added to a pretrained tokenizer, and encoding them as single tokens."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from fairseq.errors import UserError
from fairseq.text.subwords import WORD_START, Tokenizer
from fairseq.utils.pretrained_files import PretrainedFiles, read_json

# Special symbols, language tokens and padding symbols. In input text, they are tokenized like any other string.
_CONTROL_TOKEN = re.compile(
    r"</?s>|<(pad|unk|mask)>|\[(PAD|UNK|CLS|SEP|MASK)\]|madeupword\d+"
    r"|[a-z]{3}_[A-Z][a-z]{3}|__[a-z]{2,3}__|[a-z]{2}_[A-Z]{2}|>>\w+<<|<extra_id_\d+>"
)


class AddedToken(NamedTuple):
    content: str
    id: int
    is_special: bool

    @property
    def occurs_in_text(self) -> bool:
        return not _CONTROL_TOKEN.fullmatch(self.content)


def read_added_tokens(
    source: PretrainedFiles, settings: dict[str, Any], definition: dict[str, Any] | None = None
) -> list[AddedToken]:
    """Merge the tokens of added_tokens.json, tokenizer_config.json (`settings`) and tokenizer.json (`definition`)."""
    path, special_tokens = source.find_file("added_tokens.json"), get_special_tokens(settings)
    try:
        entries = [
            *({"content": content, "id": token_id} for content, token_id in (read_json(path) if path else {}).items()),
            *(entry | {"id": token_id} for token_id, entry in settings.get("added_tokens_decoder", {}).items()),
            *((definition or {}).get("added_tokens") or []),
        ]
        tokens = {
            content: AddedToken(content, int(entry["id"]), entry.get("special", content in special_tokens))
            for entry in entries
            if (content := entry["content"])
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{source.name}: cannot read the added tokens of its tokenizer files: {error}") from None
    for content in tokens:
        if content.split() != [content]:
            raise UserError(f"{source.name}: the added token {content!r} contains whitespace, which is not supported")
    return sorted(tokens.values(), key=lambda token: token.id)


def get_special_tokens(settings: dict[str, Any]) -> list[str]:
    """Return the special tokens that follow the subwords, such as the language tokens."""
    tokens = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    return [token["content"] if isinstance(token, dict) else token for token in tokens]


def encode_with_added_tokens(
    tokenizer: Tokenizer, lines: Sequence[str], language: str, tokens: Sequence[str]
) -> list[str]:
    """Leave each of `tokens` unsplit, and encode each span between them separately, as transformers does."""
    pattern = re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True)))})")
    parts_by_line = [pattern.split(line) for line in lines]  # the tokens are at odd indices
    encoded_parts = iter(tokenizer.encode([text for parts in parts_by_line for text in parts[::2]], language))
    for parts in parts_by_line:
        parts[::2] = [next(encoded_parts) for _ in parts[::2]]
    return [" ".join(filter(None, parts)) for parts in parts_by_line]


def mark_word_starts(subwords: str, tokens: Sequence[str]) -> str:
    """SentencePiece drops the space before an added token, so restore it in the space-separated `subwords`."""
    return " ".join(WORD_START + subword if subword in tokens else subword for subword in subwords.split())
