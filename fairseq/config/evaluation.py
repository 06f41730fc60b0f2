"""Flags for scoring translations and comparing systems."""

from dataclasses import dataclass
from pathlib import Path

from fairseq.config.flags import ConfigSection, flag, parse_names
from fairseq.config.lang_pair import validate_language


@dataclass(frozen=True)
class SystemsConfig(ConfigSection):
    """Systems (--path is the only one, or the first)"""

    system: tuple[list[str], ...] = flag(
        (), "a name, a checkpoint and any adapter files; give it once for each", parse=str, many=True, repeats=True
    )
    pivot: str | None = flag(None, "add a system that translates twice, through this language", parse=validate_language)
    pivot_systems: tuple[str, ...] = flag((), "one for each of these (default: the first)", many=True)
    baselines: tuple[str, ...] = flag((), "test the others against each of these (default: the first)", many=True)


@dataclass(frozen=True)
class EvaluationDataConfig(ConfigSection):
    """Test sets and results"""

    gen_subset: str = flag("test", "the split of the data-bin")
    testpref: str | None = flag(None, "instead of a data-bin: text files, named as for fairseq-preprocess")
    results_path: Path | None = flag(None, "a directory for the translations, results.json, tables.md and heat-map.png")


@dataclass(frozen=True)
class ScoringConfig(ConfigSection):
    """Scoring"""

    scoring: str = flag(
        "bleu", "upstream's BLEU4 line, or sacrebleu's BLEU or chrF", choices=["bleu", "sacrebleu", "chrf"]
    )
    sacrebleu: bool = flag(False, "the same as --scoring sacrebleu")
    sacrebleu_tokenizer: tuple[str, ...] = flag(
        (), "BLEU's tokenizer, for all or by target language, as in intl,zh=zh,th=char", parse=parse_names
    )
    sacrebleu_lowercase: bool = flag(False, "ignore case", aliases=["--ignore-case"])


@dataclass(frozen=True)
class ScoreFilesConfig(ConfigSection):
    """Files"""

    sys: str = flag("-", "the translations, or - for standard input", aliases=["-s"])
    ref: tuple[Path, ...] = flag((), "the references; give it once for each file", aliases=["-r"], repeats=True)
    target_lang: str = flag("", "their language, for --sacrebleu-tokenizer and for zh and ja", aliases=["-t"])
    order: int = flag(4, "the maximum n-gram order", aliases=["-o"], at_least=1, at_most=20)
    sentence_bleu: bool = flag(False, "print sacrebleu's score for each line")
