"""Byte-level BPE, as BART uses it: each byte of the UTF-8 text is written as one printable character."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fairseq.errors import UserError
from fairseq.text.json_tokenizer import create_definition
from fairseq.utils.pretrained_files import read_json
from fairseq.utils.text_files import read_lines

# A visible Latin-1 character encodes the byte of equal value. The other bytes map to code points from U+0100.
_INVISIBLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_BY_CHARACTER = {chr(byte): byte for byte in range(256) if byte not in _INVISIBLE_BYTES} | {
    chr(code_point): byte for code_point, byte in enumerate(_INVISIBLE_BYTES, 0x100)
}


def decode_subwords(subwords: Iterable[str]) -> str:
    """Decode the bytes of `subwords` as UTF-8, replacing invalid sequences with U+FFFD."""
    return b"".join(map(_get_subword_bytes, subwords)).decode(errors="replace")


def _get_subword_bytes(subword: str) -> bytes:
    try:
        return bytes(_BYTE_BY_CHARACTER[character] for character in subword)
    except KeyError:  # an added token, which is plain text
        return subword.encode()


def read_definition(vocabulary_path: Path, merges_path: Path) -> dict[str, Any]:
    """Return the content of the tokenizer.json that is equivalent to a vocab.json and a merges.txt."""
    ids, merges = read_json(vocabulary_path), []
    if not all(isinstance(token_id, int) for token_id in ids.values()):
        raise UserError(f"{vocabulary_path} does not map each token to an integer id")
    for line_number, line in enumerate(read_lines(merges_path), 1):
        if not line.startswith("#version"):
            if len(merge := line.split()) != 2:
                raise UserError(f"{merges_path}: line {line_number} is not a merge of two subwords")
            merges.append(merge)
    model = {
        "type": "BPE",
        **dict.fromkeys(("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix")),
        **dict.fromkeys(("fuse_unk", "byte_fallback", "ignore_merges"), False),
        "vocab": dict(sorted(ids.items(), key=lambda item: item[1])),
        "merges": merges,
    }
    pre_tokenizer = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return create_definition(model, pre_tokenizer)
