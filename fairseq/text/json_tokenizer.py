"""The only module that calls the `tokenizers` library, through the API that releases 0.2x and 1.x share."""

import json
from collections.abc import Sequence
from typing import Any

from fairseq.errors import UserError, import_optional_library


class JsonTokenizer:
    """Encodes text as the content of a tokenizer.json specifies."""

    def __init__(self, definition: bytes, symbols: Sequence[str] | None = None) -> None:
        """`symbols` overrides the token strings by id, because the library returns added tokens in normalized form."""
        self._symbols = symbols
        library = import_optional_library("tokenizers", "hub")
        try:
            tokenizer = library.Tokenizer.from_str(definition.decode())
            # From 1.0, a Tokenizer only stores settings, and its compiled form encodes.
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # releases before 1.0 raise Exception itself
            raise UserError(f"tokenizers {library.__version__} cannot load the tokenizer: {error!s:.200}") from None

    def encode(self, lines: Sequence[str]) -> list[str]:
        # One line at a time: the library's batch API starts threads, which do not survive a fork in preprocessing.
        encode = self._tokenizer.encode
        get_token = self._symbols.__getitem__ if self._symbols else self._tokenizer.id_to_token
        return [" ".join(get_token(token_id).rstrip(" ") for token_id in encode(line).ids) for line in lines]


def create_definition(
    model: dict[str, Any], pre_tokenizer: dict[str, Any], normalizer: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Return the content of a tokenizer.json without special tokens, in the format version that both releases read."""
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [],
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": None,
        "decoder": None,
        "model": model,
    }


def serialize_definition(definition: dict[str, Any]) -> bytes:
    """Data-bins and checkpoints store these bytes and compare them, so key order and separators must not change."""
    return json.dumps(definition, ensure_ascii=False, separators=(",", ":")).encode()
