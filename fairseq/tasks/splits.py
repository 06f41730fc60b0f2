"""Loading a split of a data-bin: for training, or to be translated and scored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np

from fairseq.data.corpus import Bitext
from fairseq.data.data_bin import DataBin
from fairseq.data.indexed import IndexedSentences
from fairseq.errors import UserError, format_list
from fairseq.tasks.direction import Direction
from fairseq.tasks.language_tokens import DATA_SOURCE_TAGS
from fairseq.utils.text_files import require_aligned


@dataclass(frozen=True)
class SplitFile:
    """The source and target files of one direction. A split that is only translated may lack the target."""

    data_bin: DataBin
    direction: Direction
    source: IndexedSentences
    target: IndexedSentences | None

    def to_bitext(self) -> Bitext:
        if self.target is None:
            raise UserError(f"{self.source.path} has no {self.direction.lang_pair.target} side")
        return Bitext(self.direction.lang_pair, self.direction.framing, self.source, self.target)


def has_split(data_bin: DataBin, split: str, direction: Direction) -> bool:
    pair = direction.lang_pair.pair
    return any(data_bin.find_prefix(split, pair, language) for language in pair.languages)


def open_split(data_bin: DataBin, split: str, direction: Direction, combine: bool) -> list[SplitFile]:
    """Open the files of `split`. With `combine`, `train` is followed by `train1`, `train2` and so on."""
    pair = direction.lang_pair.pair
    files: list[SplitFile] = []
    for name in (f"{split}{index or ''}" for index in count()):
        source_prefix, target_prefix = (data_bin.find_prefix(name, pair, language) for language in pair.languages)
        if files and not (combine and has_split(data_bin, name, direction)):
            break
        if source_prefix is None:
            raise UserError(
                f"there is no {data_bin.path / f'{name}.{pair}.{pair.source}.bin'}; "
                f"the data-bin's {name} sets are: {format_list(data_bin.list_pairs(name))}"
            )
        source = data_bin.open_sentences(source_prefix, direction.source_dictionary)
        target = data_bin.open_sentences(target_prefix, direction.target_dictionary) if target_prefix else None
        if target is not None:
            require_aligned(source.path, len(source), target.path, len(target))
        files.append(SplitFile(data_bin, direction, source, target))
    return files


def load_training_bitexts(
    data_bins: Sequence[DataBin], split_names: Sequence[str], direction: Direction, epoch: int, upsample_primary: int
) -> list[Bitext]:
    """Load the shard for `epoch`, cycling through those that have `direction` in any of `split_names`."""
    shards = [data_bin for data_bin in data_bins if any(has_split(data_bin, name, direction) for name in split_names)]
    shard = shards[(epoch - 1) % len(shards)] if shards else data_bins[0]
    for name in split_names:
        if len(split_names) > 1 and not any(data_bin.list_pairs(name) for data_bin in data_bins):
            raise UserError(f"--train-subset names {name}, but {shard.path} has no such split")
    present_names = [name for name in split_names if has_split(shard, name, direction)]
    files = []
    for name in present_names or split_names:  # if none is present, `open_split` reports the missing file
        files += open_split(shard, name, _add_source_tag(direction, name), combine=True)
    if len(files) > 1:
        files = [files[0]] * max(upsample_primary, 1) + files[1:]
    return [file.to_bitext() for file in files]


def _add_source_tag(direction: Direction, split: str) -> Direction:
    """Only a model with --add-data-source-prefix-tags has the tags in its dictionary."""
    tag_id = direction.source_dictionary.ids.get(DATA_SOURCE_TAGS[split]) if split in DATA_SOURCE_TAGS else None
    return replace(direction, framing=replace(direction.framing, source_tag=tag_id))


class OriginalText:
    """One side's sentences as text: the original lines if the data-bin stores them, or else decoded from ids."""

    def __init__(self, file: SplitFile, sentences: IndexedSentences) -> None:
        self._direction, self._sentences, self._is_source = file.direction, sentences, sentences is file.source
        self._language = file.direction.lang_pair.languages[0 if self._is_source else 1]
        prefix = Path(str(sentences.path).removesuffix(".bin"))
        self._lines, self._is_raw = file.data_bin.read_original_lines(prefix, len(sentences))
        self.is_rebuilt = self._lines is None

    def get_subwords(self, line_index: int) -> str:
        """Return the binarized tokens of a line, in their original spelling if the data-bin stores it."""
        if self._lines is not None and not self._is_raw:
            return " ".join(self._lines[line_index].split())
        tokens = self._sentences.take(np.array([line_index])).tokens
        if self._is_source:
            return self._direction.source_dictionary.decode(tokens)
        return self._direction.target_dictionary.decode(tokens, unknown="<<unk>>")  # matches no hypothesis token

    def get_text(self, line_index: int, remove_bpe: str | None) -> str:
        if self._lines is not None and self._is_raw:
            return " ".join(self._lines[line_index].split())
        return self._direction.detokenize(self.get_subwords(line_index), self._language, remove_bpe)
