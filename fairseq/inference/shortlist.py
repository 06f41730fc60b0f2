"""The subset of a large vocabulary that one target language needs."""

import string
from pathlib import Path

import numpy as np

from fairseq.errors import UserError
from fairseq.tasks.direction import Direction
from fairseq.text.subwords import WORD_START
from fairseq.utils.text_files import chunk_by_size, read_lines


def build_shortlist(text_path: Path, direction: Direction) -> np.ndarray:
    """Return sorted ids: the subwords of a text, the special and language tokens, and characters for other words."""
    dictionary = direction.target_dictionary
    language_path = Path(f"{text_path}.{direction.lang_pair.target}")
    path = language_path if language_path.is_file() else text_path
    if not path.is_file():
        raise UserError(f"--target-pieces finds neither {language_path} nor {text_path}")
    is_kept = np.zeros(len(dictionary), bool)
    for lines in chunk_by_size(read_lines(path)):
        is_kept[dictionary.encode(direction.tokenize(lines, is_target=True)).tokens] = True
    is_kept[list(dictionary.specials)] = False
    if not is_kept.any():
        raise UserError(f"{path} contains no text")
    characters = {character for token in np.flatnonzero(is_kept) for character in dictionary.symbols[token]}
    characters |= {*string.printable, *"".join(characters).swapcase()}
    symbols = (symbol for character in characters for symbol in (character, WORD_START + character, f"{character}@@"))
    is_kept[[dictionary.ids[symbol] for symbol in symbols if symbol in dictionary.ids]] = True
    is_kept[[*dictionary.specials, direction.framing.decoder_start, *direction.framing.prefix]] = True
    return np.flatnonzero(is_kept)
