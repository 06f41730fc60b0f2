"""Loss and BLEU on the validation sets, pooled and for each pair. Every sentence counts once."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import mean
from typing import NamedTuple

import numpy as np
import torch

from fairseq.config.criterion import MaskedLossConfig
from fairseq.config.data import BatchConfig
from fairseq.config.evaluation import ScoringConfig
from fairseq.config.inference import OutputConfig, SearchConfig, SubsetConfig
from fairseq.config.keywords import convert_keywords
from fairseq.config.training import ValidationConfig
from fairseq.criterions.accumulator import LossAccumulator
from fairseq.criterions.cross_entropy import CrossEntropyCriterion, LossSums
from fairseq.data.batching import compute_batch_bounds, sort_by_length
from fairseq.data.corpus import Corpus, LengthLimits
from fairseq.data.routed_pair import RoutedPair
from fairseq.distributed.workers import Workers
from fairseq.errors import UserError, format_list
from fairseq.evaluation.metrics import NormalizationCheck, Scorer
from fairseq.inference.engine import Engine, ProgressCallback
from fairseq.inference.renderer import Renderer
from fairseq.inference.split_translator import SplitTranslator
from fairseq.ops.device import run_with_oom_retry
from fairseq.tasks.direction import Direction
from fairseq.tasks.splits import has_split, open_split
from fairseq.text.pipeline import TextPipeline
from fairseq.text.subwords import detect_subword_style
from fairseq.training.metrics import Metrics, compute_size_metrics, flatten_pair_metrics

logger = logging.getLogger(__name__)

_BLEU_FLAG_NAMES = ("eval_bleu_remove_bpe", "eval_bleu_detok", "eval_tokenized_bleu", "search")


class ValidationInterrupted(Exception):
    """Validation was aborted, because the run has to save and stop."""


@dataclass(frozen=True)
class ValidatorConfig:
    validation: ValidationConfig
    scoring: ScoringConfig
    batch: BatchConfig


class _BleuSetup(NamedTuple):
    direction: Direction  # with the detokenizer of --eval-bleu-detok
    scorer: Scorer


class _WorkerResult(NamedTuple):
    sums_by_pair: dict[RoutedPair, LossSums]
    loss_seconds: float
    translations: dict[RoutedPair, list[tuple[str, str]]]  # (hypothesis, reference)


class ValidSet:
    def __init__(
        self,
        name: str,
        config: ValidatorConfig,
        engine: Engine,
        directions: Sequence[Direction],
        criterion: CrossEntropyCriterion,
        workers: Workers,
    ) -> None:
        self.name, self.engine, self.criterion, self.workers = name, engine, criterion, workers
        self.config, self.scoring = config.validation, config.scoring
        self.task, self.model, data_bin = engine.task, engine.models[0], engine.data_bin
        combine = self.config.combine_valid_subsets or self.task.is_round_robin
        # A pair may lack validation data if another pair has some.
        directions_with_data = [direction for direction in directions if has_split(data_bin, name, direction)]
        available_directions = directions_with_data or directions  # if there are none, `open_split` raises the error
        self.files = {
            direction.lang_pair: open_split(data_bin, name, direction, combine) for direction in available_directions
        }
        if missing_pairs := [direction.lang_pair for direction in directions if direction.lang_pair not in self.files]:
            if self.config.eval_lang_pairs:
                raise UserError(
                    f"{data_bin.path} has no {name} set for {format_list(missing_pairs)}, of --eval-lang-pairs"
                )
            logger.warning(f"{data_bin.path} has no {name} set for {format_list(missing_pairs)}")
        batch_config = config.batch
        limits = LengthLimits(
            engine.max_source_length, engine.max_target_length, batch_config.skip_invalid_size_inputs_valid_test
        )
        self.corpus = corpus = Corpus([file.to_bitext() for files in self.files.values() for file in files], limits)
        max_sentences = self.config.batch_size_valid or batch_config.batch_size
        max_tokens = self.config.max_tokens_valid or batch_config.get_token_limit()
        self.batches, self.step_count = [], 0
        for indices in corpus.indices.values():
            order = sort_by_length(indices, corpus.source_lengths, corpus.target_lengths)
            bounds = compute_batch_bounds(corpus.get_sizes(order), max_tokens, max_sentences)
            self.batches += [order[start:stop] for start, stop in bounds]
            self.step_count = max(self.step_count, len(bounds)) if self.task.is_round_robin else len(self.batches)
        self.search = engine.resolve_search(
            SearchConfig.from_values(convert_keywords(self.config.eval_bleu_args or {}, [SearchConfig]))
        )
        self._bleu_setups: dict[RoutedPair, _BleuSetup] = {}
        if self.config.eval_bleu:
            self._bleu_setups = {
                direction.lang_pair: self._create_bleu_setup(direction) for direction in available_directions
            }

    def list_metric_names(self) -> list[str]:
        names = list(self.criterion.compute_metrics(LossSums(1, 1, 1, 1)))
        if self.config.eval_bleu:
            names.append("bleu")
        if len(self.files) > 1:
            names += [f"{pair}:{name}" for pair in self.files for name in names]
        return names

    def compute_fingerprint(self, metric: str) -> str:
        """Identify everything that `metric` depends on, except the model."""
        # Checkpoints store the result, so the order and the types of these values are part of their format.
        scoring, criterion_config = self.scoring, self.criterion.config
        if metric.endswith("bleu"):
            scorer_values = [
                scoring.scoring,
                scoring.sacrebleu,
                scoring.sacrebleu_tokenizer,
                scoring.sacrebleu_lowercase,
            ]
            values = [self.config.eval_bleu_args, scorer_values]
            non_default_values = self.config.get_non_default_values() | {"search": self.task.search_defaults}
            non_default_values = {
                name: non_default_values[name] for name in _BLEU_FLAG_NAMES if non_default_values.get(name)
            }
        else:
            values = [[criterion_config.criterion, criterion_config.label_smoothing, criterion_config.sentence_avg]]
            masking = getattr(self.criterion, "masking", MaskedLossConfig())
            non_default_values = replace(masking, source_noise=0.0).get_non_default_values()  # validation adds no noise
        # The suffix is empty by default, so that runs from before format version 3 keep their fingerprint.
        return f"{self.corpus.compute_fingerprint()} {values}{non_default_values or ''}"

    def evaluate(self, num_updates: int, should_stop: Callable[[], bool] = lambda: False) -> Metrics:
        """Return the pooled metrics, and those of each pair if there are several.

        If `should_stop` returns True on any worker, all workers raise `ValidationInterrupted`.
        """
        results = [result for result in self.workers.all_gather(self._evaluate_shard(should_stop)) if result]
        if len(results) < self.workers.world_size:
            raise ValidationInterrupted
        sums_by_pair = {pair: sum((result.sums_by_pair[pair] for result in results), LossSums()) for pair in self.files}
        total = sum(sums_by_pair.values(), LossSums())
        metrics = self.criterion.compute_metrics(total) | {"wps": total.token_count / results[0].loss_seconds}
        metrics |= compute_size_metrics(self.task, self.criterion, total, self.step_count)
        metrics_by_pair = {pair: self.criterion.compute_metrics(sums) for pair, sums in sums_by_pair.items()}
        for pair in self._bleu_setups:
            translations = [entry for result in results for entry in result.translations[pair]]
            metrics_by_pair[pair]["bleu"] = self._compute_bleu(pair, translations)
        if self._bleu_setups:
            metrics["bleu"] = mean(pair_metrics["bleu"] for pair_metrics in metrics_by_pair.values())
        metrics["num_updates"] = num_updates
        if len(metrics_by_pair) > 1:
            metrics |= flatten_pair_metrics(metrics_by_pair)
        return metrics

    def _evaluate_shard(self, should_stop: Callable[[], bool]) -> _WorkerResult | None:
        """Return None if `should_stop` aborted the evaluation."""

        def check_stop(_: object = None) -> None:
            if should_stop():
                raise ValidationInterrupted

        was_training, start_time = self.model.training, time.perf_counter()
        self.model.eval()
        try:
            sums_by_pair = self._compute_loss_sums(check_stop)
            loss_seconds = time.perf_counter() - start_time
            translations = {pair: self._translate_shard(pair, check_stop) for pair in self._bleu_setups}
        except ValidationInterrupted:
            return None
        finally:
            self.model.train(was_training)
        return _WorkerResult(sums_by_pair, loss_seconds, translations)

    @torch.no_grad()
    def _compute_loss_sums(self, check_stop: Callable[[], None]) -> dict[RoutedPair, LossSums]:
        accumulator = LossAccumulator(list(self.files), self.model.device)

        def add_batch(indices: Sequence[int]) -> list[None]:
            accumulator.add_batch(self.model, self.criterion, self.corpus.get_examples(np.array(indices)))
            return []

        for batch in self.batches[self.workers.rank :: self.workers.world_size]:
            check_stop()
            run_with_oom_retry(add_batch, batch.tolist())
        return accumulator.decode_sums(accumulator.as_tensor().tolist())

    def _create_bleu_setup(self, direction: Direction) -> _BleuSetup:
        scoring = replace(self.scoring, scoring="sacrebleu")
        if self.config.eval_bleu_detok == "moses":
            direction = replace(direction, pipeline=replace(direction.pipeline or TextPipeline(), tokenizer="moses"))
        if self.config.eval_tokenized_bleu:
            scoring = replace(scoring, sacrebleu_tokenizer=("none",))
        return _BleuSetup(direction, Scorer(scoring, direction.lang_pair.target, direction.pipeline))

    def _translate_shard(self, pair: RoutedPair, on_progress: ProgressCallback) -> list[tuple[str, str]]:
        """Return (hypothesis, reference) for each sentence in this worker's shard."""
        direction = self._bleu_setups[pair].direction
        renderer = Renderer(direction, OutputConfig(remove_bpe=self.config.eval_bleu_remove_bpe))
        shard = SubsetConfig(num_shards=self.workers.world_size, shard_id=self.workers.rank)
        files = [replace(file, direction=direction) for file in self.files[pair]]
        windows = SplitTranslator(self.engine, files, shard, renderer).translate_windows(self.search, on_progress)
        return [(renderer.render_best(item), item.reference or "") for window in windows for item in window]

    def _compute_bleu(self, pair: RoutedPair, entries: list[tuple[str, str]]) -> float:
        (texts, references), scorer = zip(*entries, strict=True), self._bleu_setups[pair].scorer
        scorer.clear()
        scorer.add(texts, references)
        normalization = NormalizationCheck()
        normalization.add(f"the translations of {self.name} {pair}", texts)
        normalization.add(f"the references of {self.name} {pair}", references)
        normalization.warn_if_mixed()
        if self.config.eval_bleu_print_samples:
            logger.info(f"example hypothesis: {texts[0]}")
            logger.info(f"example reference: {references[0]}")
        style = next(filter(None, map(detect_subword_style, texts)), None)
        subword_note = f" on {style} subwords (see --eval-bleu-remove-bpe)" if style else ""
        logger.info(f"{self.name} {pair}{subword_note}: {scorer.get_signature()} = {scorer.compute_score().score:.2f}")
        return float(scorer.compute_score().score)


def create_valid_sets(
    config: ValidatorConfig,
    engine: Engine,
    directions: Sequence[Direction],
    criterion: CrossEntropyCriterion,
    workers: Workers,
) -> list[ValidSet]:
    if not (names := config.validation.valid_subset):
        raise UserError("--valid-subset names no split; to train without one, use --disable-validation")
    return [ValidSet(name, config, engine, directions, criterion, workers) for name in names]
