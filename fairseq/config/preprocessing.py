"""Flags for building a data-bin."""

from dataclasses import dataclass
from pathlib import Path

from fairseq.config.flags import ConfigSection, flag, parse_names, refuse_flags
from fairseq.config.lang_pair import parse_language_list
from fairseq.errors import UserError


@dataclass(frozen=True)
class CorpusFilesConfig(ConfigSection):
    """Files"""

    corpus: tuple[Path, ...] = flag(
        (), "clean and split these TMX, XLIFF, PO, TSV, CSV, JSONL or aligned text files, gzipped or not", many=True
    )
    columns: tuple[str, ...] = flag(
        (), "with --corpus: the source and target columns or JSON keys, as in English,German or 2,3", parse=parse_names
    )
    keep_fuzzy: bool = flag(False, "with --corpus: also use translations that are marked as fuzzy or as drafts")
    trainpref: str | None = flag(None, "prefix of the training files, as in raw/train")
    validpref: str | None = flag(None, "prefixes of the validation files, separated by commas", separator=",")
    testpref: str | None = flag(None, "prefixes of the test files, separated by commas", separator=",")
    destdir: Path = flag(Path("data-bin"), "the directory to write, or to add to")
    only_source: bool = flag(False, "there is no target side")
    dict_only: bool = flag(False, "write only the dictionaries")
    hold_out: float | None = flag(
        None,
        "split this fraction (alone: 0.05) off the training files for validation, and as much for testing",
        bare="0.05",
        at_least=1e-9,
        at_most=0.4,
    )
    workers: int | None = flag(None, "processes to use (default: one for each core, up to 16)", at_least=1)

    def validate(self) -> None:
        if not self.corpus:
            refuse_flags(self.get_non_default_values().keys() & {"columns", "keep_fuzzy"}, "needs --corpus")
            return
        refuse_flags(
            self.get_non_default_values().keys() & {"trainpref", "only_source", "dict_only"},
            "does not go with --corpus",
        )
        if self.columns and (len(self.columns) != 2 or self.columns[0] == self.columns[1]):
            raise UserError("--columns takes the source column and the target column, as in English,German or 2,3")


@dataclass(frozen=True)
class VocabularyConfig(ConfigSection):
    """Vocabulary"""

    vocab_size: int = flag(
        8000, "with --lang-pairs or --corpus: the number of subwords to learn", at_least=300, at_most=1_000_000
    )
    srcdict: Path | None = flag(None, "use this source dictionary")
    tgtdict: Path | None = flag(None, "use this target dictionary")
    joined_dictionary: bool = flag(False, "one dictionary for both sides")
    thresholdsrc: int = flag(0, "source tokens rarer than this become <unk>")
    thresholdtgt: int = flag(0, "target tokens rarer than this become <unk>")
    nwordssrc: int = flag(-1, "the maximum size of the source dictionary")
    nwordstgt: int = flag(-1, "the maximum size of the target dictionary")
    padding_factor: int = flag(8, "pad a new dictionary to a multiple of this", at_least=1, at_most=65536)


@dataclass(frozen=True)
class ModelVocabularyConfig(ConfigSection):
    """For a trained model"""

    pretrained: str | None = flag(None, "tokenize raw text as this model does: a checkpoint, a hub name or a directory")
    new_langs: tuple[str, ...] = flag(
        (), "but learn --vocab-size subwords for each of these, which it lacks", parse=parse_language_list
    )
