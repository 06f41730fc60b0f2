"""Flags for training data, validation and stopping."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairseq.config.flags import ConfigSection, flag, parse_json_object, parse_names
from fairseq.config.inference import REMOVE_BPE_STYLES
from fairseq.config.lang_pair import LangPair, parse_language_list, parse_pairs, validate_language


@dataclass(frozen=True)
class StoppingConfig(ConfigSection):
    """When to stop (with --restore-file, the counts include the checkpoint's)"""

    max_epoch: int = flag(0, "after this epoch", at_least=0)
    max_update: int = flag(0, "after this update", at_least=0)
    stop_time_hours: float = flag(0.0, "after this many hours of training", at_least=0)
    stop_min_lr: float = flag(-1.0, "when the learning rate has fallen to this")
    patience: int = flag(-1, "after N validations without a new best")
    min_improvement: float = flag(
        0.0, "a new best must beat the previous best by this fraction of it, such as 0.01", at_least=0, at_most=1
    )

    def exceeds_time_limit(self, seconds: float) -> bool:
        return 0 < self.stop_time_hours * 3600 < seconds


@dataclass(frozen=True)
class ValidationConfig(ConfigSection):
    """Validation data"""

    valid_subset: tuple[str, ...] = flag(
        ("valid",), "the splits; the first picks the best checkpoint", parse=parse_names
    )
    eval_lang_pairs: tuple[LangPair, ...] = flag(
        (), "validate these instead of the training pairs; they need no training data", parse=parse_pairs
    )
    combine_valid_subsets: bool = flag(False, "`valid` includes `valid1`, `valid2`...", aliases=["--combine-val"])
    max_tokens_valid: int | None = flag(None, "default: --max-tokens", at_least=1)
    batch_size_valid: int | None = flag(None, "default: --batch-size", aliases=["--max-sentences-valid"], at_least=1)
    eval_bleu: bool = flag(False, "also translate, and log BLEU for each pair and its mean")
    eval_bleu_args: dict[str, Any] | None = flag(None, 'search options, as in {"beam": 5}', parse=parse_json_object)
    eval_bleu_remove_bpe: str | None = flag(None, "as --remove-bpe", choices=REMOVE_BPE_STYLES, bare="@@ ")
    eval_bleu_detok: str = flag("space", "the detokenizer, if the data records none", choices=["space", "moses"])
    eval_tokenized_bleu: bool = flag(False, "split on spaces only when scoring")
    eval_bleu_print_samples: bool = flag(False, "log a translation and its reference")


@dataclass(frozen=True)
class ValidationScheduleConfig(ConfigSection):
    """When to validate"""

    validate_interval: int = flag(1, "after every N epochs", at_least=1)
    validate_interval_updates: int = flag(0, "also after every N updates", at_least=0)
    validate_after_updates: int = flag(0, "not before this update", at_least=0)
    disable_validation: bool = flag(False, "do not validate")


@dataclass(frozen=True)
class SyntheticDataConfig(ConfigSection):
    """Training on monolingual data (the pair de-de holds that of de)"""

    denoise: tuple[str, ...] = flag(
        (), "also train to reconstruct these languages' text from a noised copy", parse=parse_language_list
    )
    denoise_rate: float = flag(0.3, "the fraction of tokens to drop or replace; 0 only copies", at_least=0, at_most=1)
    backtranslate: tuple[LangPair, ...] = flag(
        (), "also train these pairs, on monolingual target text and its back-translation", parse=parse_pairs
    )
    backtranslate_via: str | None = flag(
        None, "back-translate by pivoting through this language", parse=validate_language
    )
    distil: tuple[LangPair, ...] = flag(
        (), "also train these pairs, on monolingual source text and its translation by pivoting", parse=parse_pairs
    )
    distil_via: str = flag("en", "the language to pivot through", parse=validate_language)
    distil_teacher: tuple[Path, ...] = flag(
        (), "distil from this checkpoint, followed by any adapter files, instead of by pivoting", many=True
    )


@dataclass(frozen=True)
class EpochConfig(ConfigSection):
    """Training data"""

    train_subset: str = flag("train", "the splits to train on, separated by commas")
    upsample_primary: int = flag(1, "use `train` N times for each use of `train1`, `train2`...")
    sampling_method: str | None = flag(
        None,
        "how an epoch samples the pairs (default: RoundRobin for multilingual_translation, else concat)",
        choices=["RoundRobin", "concat", "uniform", "temperature"],
    )
    sampling_temperature: float = flag(1.5, "a pair's share is its size to the power 1/T", at_least=0.01)
    virtual_data_size: int | None = flag(None, "sentences in a sampled epoch", at_least=1)

    @property
    def split_names(self) -> tuple[str, ...]:
        """The splits of --train-subset. The first is the primary split, which gives the default directions."""
        return parse_names(self.train_subset) or (self.train_subset,)


@dataclass(frozen=True)
class MemoryConfig(ConfigSection):
    """Memory"""

    checkpoint_activations: bool = flag(
        False, "store only each layer's input, and recompute the rest in the backward pass"
    )


@dataclass(frozen=True)
class BertTrainingConfig(ConfigSection):
    """Training BERTs, which are otherwise frozen"""

    finetune_embeddings: bool = flag(False, "train their embeddings, and so the output layer")
    finetune_whole_encoder: bool = flag(False, "train all weights of both BERTs")
    train_from_scratch: bool = flag(False, "train all weights of both BERTs, from random weights")
