"""The mapping between tokens and ids, and its `dict.*.txt` file."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, count, islice, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fairseq.errors import UserError
from fairseq.text.subwords import detect_subword_style
from fairseq.utils.ragged import Ragged
from fairseq.utils.text_files import read_lines

SPECIAL_SYMBOLS = ("<s>", "<pad>", "</s>", "<unk>")
BOS, PAD, EOS, UNK = range(4)

_BERT_SPECIALS, _BERT_MASK = ("[CLS]", "[PAD]", "[SEP]", "[UNK]"), "[MASK]"
MASK_SYMBOL = "<mask>"

_OVERWRITE_SUFFIX = " #fairseq:overwrite"


class SpecialIds(NamedTuple):
    bos: int = BOS
    pad: int = PAD
    eos: int = EOS
    unk: int = UNK


class Dictionary:
    """An immutable symbol table.

    `symbols` normally starts with `SPECIAL_SYMBOLS`, which the file omits. Otherwise, as for BERT and Marian,
    `includes_specials` is set and the file lists every symbol.
    """

    def __init__(self, symbols: Sequence[str], counts: Sequence[int] | None = None) -> None:
        self.symbols = list(symbols)
        self.counts = list(counts or [1] * len(symbols))
        self.ids = {symbol: index for index, symbol in enumerate(symbols)}  # a repeated symbol maps to its last id
        self.includes_specials = tuple(symbols[: len(SPECIAL_SYMBOLS)]) != SPECIAL_SYMBOLS
        self.is_bert_vocabulary = self.includes_specials and all(symbol in self.ids for symbol in _BERT_SPECIALS)
        names = _BERT_SPECIALS if self.is_bert_vocabulary else ("</s>", *SPECIAL_SYMBOLS[1:])  # Marian has no <s>
        self.specials = SpecialIds(*map(self.ids.__getitem__, names)) if self.includes_specials else SpecialIds()

    def __len__(self) -> int:
        return len(self.symbols)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dictionary) and self.symbols == other.symbols

    def extends(self, other: "Dictionary") -> bool:
        """Return whether every id of `other` maps to the same symbol in this dictionary."""
        return self.symbols[: len(other)] == other.symbols

    @property
    def mask(self) -> int:
        return self.ids[_BERT_MASK if self.is_bert_vocabulary else MASK_SYMBOL]

    @cached_property
    def non_special_ids(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self)), [*self.specials, self.mask])

    @cached_property
    def serialized_symbols(self) -> str:
        """One symbol per line. It is cached, so that a checkpoint stores it once for all languages that share it."""
        return "\n".join(self.symbols)

    def compute_fingerprint(self, size: int | None = None) -> str:
        """Return a digest of the first `size` symbols, which appending symbols does not change."""
        return hashlib.sha256("\n".join(self.symbols[:size]).encode()).hexdigest()[:16]

    @cached_property
    def subword_style(self) -> str | None:
        """The --remove-bpe style whose markers the symbols contain, or None for a word-level dictionary."""
        styles = Counter(detect_subword_style(f"{symbol} ") for symbol in self.symbols)
        return next((style for style, frequency in styles.most_common() if style and frequency > len(self) / 20), None)

    def with_symbols(self, symbols: Iterable[str], count: int = 1) -> "Dictionary":
        """Return a dictionary with the missing entries of `symbols` appended."""
        missing = [symbol for symbol in dict.fromkeys(symbols) if symbol not in self.ids]
        return Dictionary(self.symbols + missing, self.counts + [count] * len(missing)) if missing else self

    def pad_to_multiple(self, multiple: int) -> "Dictionary":
        padding_symbols = (symbol for index in count() if (symbol := f"madeupword{index:04d}") not in self.ids)
        return self.with_symbols(islice(padding_symbols, -len(self) % multiple), count=0)

    def encode(self, lines: Sequence[str]) -> Ragged:
        """Convert lines of space-separated tokens to ids, appending </s> to each sentence."""
        sentences = [line.split() for line in lines]
        lengths = np.fromiter(map(len, sentences), np.int64, len(sentences))
        ids = map(self.ids.get, chain.from_iterable(sentences), repeat(self.specials.unk))
        tokens = np.fromiter(ids, np.int64, lengths.sum())
        return Ragged(np.insert(tokens, np.cumsum(lengths), self.specials.eos), lengths + 1)

    def decode(self, tokens: np.ndarray, unknown: str | None = None) -> str:
        text_ids = (token for token in tokens.tolist() if token not in self.specials[:3])
        return " ".join(
            unknown if unknown and token == self.specials.unk else self.symbols[token] for token in text_ids
        )

    @classmethod
    def from_counts(cls, counts: Counter[str], threshold: int, size: int) -> "Dictionary":
        """Sort tokens by descending count, then alphabetically. If positive, `size` limits the total symbol count."""
        entries = [entry for entry in counts.items() if entry[1] >= threshold and entry[0] not in SPECIAL_SYMBOLS]
        entries.sort(key=lambda entry: (-entry[1], entry[0]))
        if size > 0:
            del entries[max(size - len(SPECIAL_SYMBOLS), 0) :]
        entries[:0] = [(symbol, 1) for symbol in SPECIAL_SYMBOLS]
        return cls([symbol for symbol, _ in entries], [frequency for _, frequency in entries])

    @classmethod
    def from_bert(cls, symbols: Sequence[str], name: object, counts: Sequence[int] | None = None) -> "Dictionary":
        for symbol in (*_BERT_SPECIALS, _BERT_MASK):
            if symbol not in symbols:
                raise UserError(f"{name} is not a BERT vocabulary: it lacks {symbol}")
        return cls(symbols, counts)

    @classmethod
    def load(cls, path: Path, includes_specials: bool = False) -> "Dictionary":
        """Read a dictionary file. With `includes_specials`, each symbol's id is its line index."""
        implicit_symbols = () if includes_specials else SPECIAL_SYMBOLS
        symbols, counts, seen = list(implicit_symbols), [1] * len(implicit_symbols), set(implicit_symbols)
        for line_number, line in enumerate(read_lines(path), 1):
            if not (line := line.rstrip()):
                continue
            entry = line.removesuffix(_OVERWRITE_SUFFIX)
            symbol, _, frequency = entry.replace("\t", " ").rpartition(" ")
            # A few pretrained dictionaries have a whitespace symbol, which must keep its id.
            symbol = symbol.strip(" ") or symbol
            # German BERT has an empty symbol.
            is_blank = not symbol and not (includes_specials and entry.startswith(" "))
            if is_blank or " " in symbol.strip() or not frequency.removeprefix("-").isdecimal():
                raise UserError(f"{path}, line {line_number}: expected a token and a count, not {line[:60]!r}")
            if symbol in seen and entry == line and not includes_specials:
                raise UserError(f"{path}, line {line_number}: {symbol!r} is already in the dictionary")
            seen.add(symbol)
            symbols.append(symbol)  # including duplicates: checkpoints depend on the resulting ids
            counts.append(int(frequency))
        if len(symbols) == len(implicit_symbols):
            raise UserError(f"{path} is empty")
        return cls(symbols, counts) if seen.issuperset(SPECIAL_SYMBOLS[1:]) else cls.from_bert(symbols, path, counts)

    def save(self, path: Path) -> None:
        seen = set(() if self.includes_specials else SPECIAL_SYMBOLS)
        with path.open("w", encoding="utf-8", newline="\n") as stream:
            for symbol, frequency in islice(zip(self.symbols, self.counts, strict=True), len(seen), None):
                stream.write(f"{symbol} {frequency}{_OVERWRITE_SUFFIX if symbol in seen else ''}\n")
                seen.add(symbol)
