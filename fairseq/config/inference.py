"""Flags for search, and for the input and output of translation."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from fairseq.config.flags import ConfigSection, flag
from fairseq.errors import UserError

MAX_BEAM = 500
REMOVE_BPE_STYLES = ("subword_nmt", "@@ ", "@@", "sentencepiece", "wordpiece", "letter", "silence", "_EOW", "none")


@dataclass(frozen=True)
class SearchConfig(ConfigSection):
    """Search"""

    is_model_dependent: ClassVar[bool] = True

    beam: int = flag(5, "the beam size; in mask-predict, the length candidates (4)", at_least=1, at_most=MAX_BEAM)
    nbest: int = flag(1, "hypotheses printed for a sentence", at_least=1)
    lenpen: float = flag(1.0, "divide a score by its length to this power", at_least=-50, at_most=50)
    unnormalized: bool = flag(False, "do not divide scores by length")
    unkpen: float = flag(0.0, "subtract this from the log-probability of <unk>")
    min_len: int = flag(1, "the minimum length in tokens", at_least=0, at_most=2**31 - 1)
    max_len_a: float | None = flag(None, "the maximum length is A * source length + B", at_least=0)
    max_len_b: int | None = flag(None, "default without either: 3 * source length + 10, and at least 200", at_least=0)
    no_repeat_ngram_size: int = flag(0, "no n-gram of this size occurs twice", at_least=0)
    beam_threshold: float | None = flag(None, "prune a hypothesis this many nats behind the best", at_least=0)
    beam_threshold_length: int = flag(12, "beyond N tokens, that margin grows in proportion to the length", at_least=1)
    target_pieces: Path | None = flag(None, "restrict the output to the subwords of this file, or of PATH.LANG")
    temperature: float = flag(1.0, "divide the logits by this", at_least=1e-3)
    sampling: bool = flag(False, "sample --beam translations instead of searching")
    sampling_topk: int = flag(-1, "sample from the N most probable tokens")
    sampling_topp: float = flag(-1.0, "sample from the most probable tokens whose probabilities sum to X", at_most=1)
    mask_pred_iter: int = flag(
        10, "mask-predict's maximum iterations", aliases=["--mask_pred_iter"], at_least=1, at_most=1000
    )
    length_weight: float = flag(0.0, "the weight of the length's log-probability in mask-predict's scores", at_least=0)
    retain_iter_history: bool = flag(False, "print each mask-predict iteration in E- lines")

    def validate(self) -> None:
        if self.nbest > self.beam:
            raise UserError(f"--nbest {self.nbest} is more than --beam {self.beam}")
        if not self.sampling and (self.sampling_topk > 0 or self.sampling_topp > 0):
            raise UserError("--sampling-topk and --sampling-topp need --sampling")
        if self.sampling and self.beam_threshold is not None:
            raise UserError("--beam-threshold is for beam search, and does not go with --sampling")
        if self.beam_threshold is None and self.beam_threshold_length != SearchConfig.beam_threshold_length:
            raise UserError("--beam-threshold-length needs --beam-threshold or --fast")

    def get_max_length(self, source_length: int, model_limit: int) -> int:
        """Return the maximum token count before the final </s>, which is at most `model_limit`."""
        slope, offset = self.max_len_a, self.max_len_b
        if slope is None and offset is None:
            return min(max(200, 3 * source_length + 10, self.min_len), model_limit)
        return int(min((slope or 0) * source_length + min(200 if offset is None else offset, model_limit), model_limit))


@dataclass(frozen=True)
class OutputConfig(ConfigSection):
    """Output"""

    remove_bpe: str | None = flag(
        None, "join subwords into words", aliases=["--post-process"], choices=REMOVE_BPE_STYLES, bare="subword_nmt"
    )
    print_alignment: str | None = flag(None, "print A- lines from the attention", choices=["hard", "soft"], bare="hard")
    replace_unk: str | None = flag(None, "replace <unk> by its source token, or by that one's entry in a file", bare="")
    keep_inference_langtok: bool = flag(False, "leave the target's language token in the output")

    @property
    def needs_attention(self) -> bool:
        return self.print_alignment is not None or self.replace_unk is not None


@dataclass(frozen=True)
class SubsetConfig(ConfigSection):
    """What to translate"""

    gen_subset: str = flag("test", "the split")
    num_shards: int = flag(1, "divide the split into N shards", at_least=1)
    shard_id: int = flag(0, "and translate this one, counted from 0", at_least=0)
    prefix_size: int = flag(0, "start each translation with N tokens of its reference", at_least=0)
    score_reference: bool = flag(False, "score the references instead of searching")
    results_path: Path | None = flag(None, "write to generate-SUBSET.txt in this directory")
    quiet: bool = flag(False, "print only the score")

    def validate(self) -> None:
        if self.shard_id >= self.num_shards:
            raise UserError(f"--shard-id {self.shard_id} must be less than --num-shards {self.num_shards}")


@dataclass(frozen=True)
class InputConfig(ConfigSection):
    """Input"""

    input: str = flag("-", "the text file, or - for standard input")
    mixed_directions: bool = flag(False, "each line starts with its direction and a tab, as in de-fr")
    constraints: str | None = flag(
        None,
        "tabs separate each line from phrases that its translation must contain",
        choices=["ordered", "unordered"],
        bare="ordered",
    )
    buffer_size: int = flag(0, "the maximum lines to sort into batches at once, if more than 10000", at_least=0)


@dataclass(frozen=True)
class SentenceSplittingConfig(ConfigSection):
    """Lines of several sentences"""

    split_sentences: bool = flag(
        False, "translate each sentence separately, even with a model that was trained on paragraphs"
    )
    no_split_sentences: bool = flag(False, "translate each line as one input, however long it is")

    def validate(self) -> None:
        if self.split_sentences and self.no_split_sentences:
            raise UserError("choose one of --split-sentences and --no-split-sentences")


@dataclass(frozen=True)
class OutputFileConfig(ConfigSection):
    """Plain text"""

    output: Path | None = flag(None, "write to this file atomically, instead of to standard output")
