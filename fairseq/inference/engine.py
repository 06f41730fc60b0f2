"""Batching over loaded models: token ids in, hypotheses out. Every command and the Python API use it."""

import logging
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from fairseq.checkpoints.loading import LoadedModel
from fairseq.config.commands import EngineConfig
from fairseq.config.data import BatchConfig, DirectionConfig
from fairseq.config.flags import refuse_flags
from fairseq.config.inference import SearchConfig
from fairseq.config.lang_pair import LangPair
from fairseq.config.presets import T5
from fairseq.data.data_bin import DataBin
from fairseq.distributed.replicas import Replicas
from fairseq.errors import UserError, format_list
from fairseq.generation.constraints import Constraints
from fairseq.generation.device_search.scheduler import can_search_on_device, get_scheduler
from fairseq.generation.host_search import get_batch_key
from fairseq.generation.search_types import Hypothesis, OutputVocabulary, SearchRequest
from fairseq.inference.model_runner import BatchFunction, Job, SearchOperation
from fairseq.inference.replica_jobs import (
    ConfigureFunction,
    MaskPredictBatch,
    ScoringBatch,
    load_ensemble,
    load_replica,
)
from fairseq.inference.shortlist import build_shortlist
from fairseq.inference.workers import Workers, create_local_workers, reserve_replica_workers, run_jobs
from fairseq.ops import device as devices
from fairseq.tasks.direction import Direction, select_pairs
from fairseq.utils.grouping import group_indices

logger = logging.getLogger(__name__)

# A batch's source tokens times its beam. On a CPU, larger batches only overflow the cache.
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 7_000, 60_000
# In scoring, every target token has a row of logits, so a batch is sized as for this beam.
_SCORING_BEAM = 10
# The pruning of --fast. docs/performance.md says how it was chosen.
_FAST_DEFAULTS = {"beam_threshold": 1.5}
_T5_FAST_DEFAULTS = {"beam_threshold": 0.75, "beam_threshold_length": 64}
_MASK_PREDICT_LENGTH_COUNT = 4
_MAX_CACHED_DIRECTIONS = 4096
_BEAM_SEARCH_FLAGS = {"sampling", "no_repeat_ngram_size", "beam_threshold", "target_pieces"}
_MASK_PREDICT_FLAGS = {"mask_pred_iter", "length_weight", "retain_iter_history"}

type ProgressCallback = Callable[[int], object]  # takes the number of sentences that have just finished


class GenerationRequest(NamedTuple):
    """One sentence to translate. Its result depends on no other request."""

    direction: Direction  # with its adapters
    source: np.ndarray  # with its language token and </s>
    search: SearchConfig
    sample_index: int = 0  # seeds its sampling, together with --seed
    prefix: np.ndarray | None = None  # the translation's first tokens, after any language token
    needs_attention: bool = False
    constraints: Constraints | None = None


def _ignore_progress(sentence_count: int) -> None:
    pass


def _group_by_direction_and_search(
    requests: Sequence[GenerationRequest],
) -> Iterator[tuple[tuple[Direction, SearchConfig], list[int]]]:
    for search, indices in group_indices(request.search for request in requests).items():
        for direction, positions in group_indices(requests[index].direction for index in indices).items():
            yield (direction, search), [indices[position] for position in positions]


class Engine:
    def __init__(
        self,
        members: Sequence[LoadedModel],
        batching: BatchConfig,
        seed: int,
        replicas: Replicas | None = None,
        prunes_by_default: bool = False,
    ) -> None:
        """Several `members` are an ensemble. With `replicas`, those run the batches, and `members` provide metadata."""
        self.members, self.batching, self.replicas = members, batching, replicas
        self.task, self.models = members[0].task, [member.model for member in members]
        self.max_source_length = min(model.architecture.max_source_positions for model in self.models)
        self.max_target_length = min(model.architecture.max_target_positions for model in self.models)
        self._seed, self._prunes_by_default = seed, prunes_by_default
        self._configure_replica: ConfigureFunction | None = None  # applied before each step
        self._directions: dict[tuple[LangPair, str | None], Direction] = {}
        self._has_warned = threading.Event()  # that no domain applies. A `ScheduledEngine` shares this object.
        self._shortlists: dict[tuple[Path, str], np.ndarray] = {}

    @classmethod
    def load(cls, config: EngineConfig, is_one_of_several: bool = False) -> Self:
        """`is_one_of_several` is as for `load_model`."""
        first_index = config.workers.device_id
        device_indices = range(first_index, first_index + (config.workers.distributed_world_size or 1))
        if 0 < (gpu_count := devices.count_usable_gpus(config.device)) < device_indices.stop:
            raise UserError(f"{device_indices.stop} GPUs are needed, but {gpu_count} are visible")
        has_replicas = len(device_indices) > 1
        members = load_ensemble(config, None if has_replicas else first_index, is_one_of_several)
        if len({member.task.architecture.decodes_in_parallel for member in members}) > 1:
            raise UserError("an ensemble cannot combine mask-predict models with autoregressive models")
        for pair in config.model.languages.lang_pairs:
            members[0].task.require_known(members[0].task.resolve_pair(pair))
        replicas = Replicas(partial(load_replica, config), device_indices) if has_replicas else None
        return cls(members, config.batch, config.device.seed, replicas, config.speed.fast)

    @property
    def data_bin(self) -> DataBin:
        """The first directory of the `data` argument."""
        return self.members[0].resources.data_bins[0]

    def configure_models(self, configure: ConfigureFunction) -> None:
        """Apply `configure` to the models that run the batches. For replicas, it replaces the previous function."""
        if self.replicas:
            self._configure_replica = configure
        else:
            configure(self.models)

    def select_direction(self, languages: DirectionConfig, domain: str | None) -> Direction:
        """Return the direction that -s and -t name. They can be omitted where only one pair matches."""
        usable_pairs = self.task.list_usable_pairs()
        pairs = select_pairs(languages, usable_pairs, "the model")
        if len(pairs) > 1:
            raise UserError(f"name the direction with -s and -t; the model was trained on {format_list(usable_pairs)}")
        return self.get_direction(pairs[0], domain)

    def get_direction(self, pair: LangPair, domain: str | None = None) -> Direction:
        """`domain` is the value of --domain."""
        if (first := self._directions.get((pair, domain))) is None:
            first, *others = (self._create_direction(member, pair, domain) for member in self.members)
            if any(other != first for other in others):
                raise UserError(
                    "an ensemble's models need the same dictionaries, language tokens and text pipeline, "
                    "and one kind of adapters"
                )
            if len(self._directions) >= _MAX_CACHED_DIRECTIONS:
                self.clear_directions()
            self._directions[pair, domain] = first
        return first

    def clear_directions(self) -> None:
        """Make `get_direction` resolve each pair and domain again."""
        self._directions.clear()

    def resolve_search(self, search: SearchConfig, **defaults: Any) -> SearchConfig:
        """Apply the defaults of the model and of --fast, and reject flags of a search method that it does not use."""
        defaults = {**self.task.search_defaults, **defaults}
        if is_parallel := self.task.architecture.decodes_in_parallel:
            defaults["beam"] = _MASK_PREDICT_LENGTH_COUNT
        elif self._prunes_by_default and not search.sampling:
            defaults |= _T5_FAST_DEFAULTS if self.task.architecture.arch == T5 else _FAST_DEFAULTS
        search = search.with_defaults(defaults)
        refuse_flags(
            search.get_non_default_values().keys() & (_BEAM_SEARCH_FLAGS if is_parallel else _MASK_PREDICT_FLAGS),
            f"does not go with {'mask-predict' if is_parallel else 'beam search'}, which this model uses",
        )
        return search

    def generate(
        self, requests: Sequence[GenerationRequest], on_progress: ProgressCallback = _ignore_progress
    ) -> list[list[Hypothesis]]:
        """Return the --nbest hypotheses of each request. Requests with equal search configs can share a batch."""
        self._validate_requests(requests)
        results: list[list[Hypothesis]] = [[] for _ in requests]
        for search, indices in group_indices(request.search for request in requests).items():
            group = [requests[index] for index in indices]
            is_direct = self._can_search_directly(search) and not any(request.constraints for request in group)
            group_results = (self._search_directly if is_direct else self._search_as_jobs)(group, search, on_progress)
            for index, hypotheses in zip(indices, group_results, strict=True):
                results[index] = hypotheses
        aligned_directions = (request.direction if request.needs_attention else None for request in requests)
        for direction, indices in group_indices(aligned_directions).items():
            pairs = [(requests[index].source, hypothesis) for index in indices for hypothesis in results[index]]
            self.add_attention(direction, pairs)
        return results

    def score(
        self, direction: Direction, sources: Sequence[np.ndarray], targets: Sequence[np.ndarray]
    ) -> list[Hypothesis]:
        """Return each framed target as a hypothesis for its framed source."""
        self._require_autoregressive("scoring a reference translation")
        pairs, start_token = list(zip(sources, targets, strict=True)), direction.framing.decoder_start
        lengths, operation = [max(map(len, pair)) for pair in pairs], ScoringBatch(direction.lang_pair, start_token)
        jobs = list(map(partial(Job, operation), pairs, self._compute_costs(lengths, _SCORING_BEAM)))
        return self._run_in_order(jobs, sorted(range(len(jobs)), key=lambda index: -lengths[index]), _ignore_progress)

    def add_attention(self, direction: Direction, pairs: Sequence[tuple[np.ndarray, Hypothesis]]) -> None:
        """Set each hypothesis's `attention` over its framed source."""
        rescored = self.score(
            direction, [source for source, _ in pairs], [hypothesis.tokens for _, hypothesis in pairs]
        )
        for (_, hypothesis), rescored_hypothesis in zip(pairs, rescored, strict=True):
            hypothesis.attention = rescored_hypothesis.attention

    def create_search_jobs(self, requests: Sequence[GenerationRequest]) -> list[Job]:
        """Return a job for each request, whose result is its --nbest hypotheses, without attention."""
        self._validate_requests(requests)
        jobs: dict[int, Job] = {}
        for (direction, search), indices in _group_by_direction_and_search(requests):
            operation: SearchOperation | BatchFunction = MaskPredictBatch(search)
            if not self.task.architecture.decodes_in_parallel:
                operation = SearchOperation(search, self._get_vocabulary(direction, search))
            costs = self._compute_costs((len(requests[index].source) for index in indices), search.beam)
            for index, cost in zip(indices, costs, strict=True):
                jobs[index] = Job(operation, self._create_search_request(requests[index]), cost)
        return [jobs[index] for index in range(len(requests))]

    def reserve_workers(self) -> AbstractContextManager[Workers]:
        """Yield the workers that run this engine's jobs. Replicas have one caller at a time, and others wait."""
        if self.replicas:
            return reserve_replica_workers(self.replicas, self.batching, self._configure_replica)
        return nullcontext(create_local_workers(self.models, self.batching))

    def _validate_requests(self, requests: Sequence[GenerationRequest]) -> None:
        if any(request.prefix is not None or request.needs_attention for request in requests):
            self._require_autoregressive("a prefix, an alignment or --replace-unk")
        if any(request.prefix is not None and request.search.target_pieces for request in requests):
            raise UserError("--target-pieces does not go with a prefix, which may contain other subwords")
        for search in {request.search for request in requests if request.constraints}:
            self._require_autoregressive("--constraints")
            if search.sampling or search.target_pieces:
                raise UserError("--constraints does not go with --sampling or --target-pieces")

    def _create_direction(self, member: LoadedModel, pair: LangPair, domain: str | None) -> Direction:
        pair, registry = self.task.resolve_pair(pair), member.task.adapters
        member.task.require_translatable(pair)
        direction = member.create_direction(pair, registry.select_domain(domain))
        if domain is None and registry.domains and not (registry.file_domains or self._has_warned.is_set()):
            self._has_warned.set()
            logger.warning(
                f"no domain applies; to use one of the model's, add --domain: {format_list(registry.domains)}"
            )
        member.task.log_if_zero_shot(pair)
        return direction

    def _require_autoregressive(self, feature: str) -> None:
        if self.task.architecture.decodes_in_parallel:
            raise UserError(f"{feature} needs an autoregressive model, but this model uses mask-predict")

    def _can_search_directly(self, search: SearchConfig) -> bool:
        """Whether a device search can get all requests at once. Jobs would cost it more time than a sentence does."""
        return self.replicas is None and can_search_on_device(self.models, search)

    def _search_directly(
        self, requests: Sequence[GenerationRequest], search: SearchConfig, on_progress: ProgressCallback
    ) -> list[list[Hypothesis]]:
        vocabularies = {
            direction.lang_pair: self._get_vocabulary(direction, search)
            for direction in group_indices(request.direction for request in requests)
        }
        scheduler = get_scheduler(self.models[0], search.beam)
        scheduler.max_sentences, scheduler.max_encoder_tokens = self.batching.batch_size, self.batching.max_tokens
        generate = partial(
            scheduler.generate, config=search, get_vocabulary=vocabularies.__getitem__, on_progress=on_progress
        )
        return devices.run_with_oom_retry(generate, list(map(self._create_search_request, requests)))

    def _search_as_jobs(
        self, requests: Sequence[GenerationRequest], search: SearchConfig, on_progress: ProgressCallback
    ) -> list[list[Hypothesis]]:
        """Directions that can share a batch run one after another, each with its longest sentences first."""
        groups: dict[Hashable, list[int]] = {}
        for direction, indices in group_indices(request.direction for request in requests).items():
            key = get_batch_key(self.models, direction.lang_pair, self._get_vocabulary(direction, search))
            groups.setdefault(key, []).extend(sorted(indices, key=lambda index: -len(requests[index].source)))
        order = [index for indices in groups.values() for index in indices]
        return self._run_in_order(self.create_search_jobs(requests), order, on_progress)

    def _create_search_request(self, request: GenerationRequest) -> SearchRequest:
        framing, seed = request.direction.framing, (self._seed, request.sample_index)
        prefix = framing.prefix if request.prefix is None else np.append(framing.prefix, request.prefix)
        lang_pair = request.direction.lang_pair
        return SearchRequest(request.source, prefix, seed, lang_pair, framing.decoder_start, request.constraints)

    def _get_vocabulary(self, direction: Direction, search: SearchConfig) -> OutputVocabulary:
        if search.target_pieces is None:
            return direction.search_specials, None
        if (key := (search.target_pieces, direction.lang_pair.target)) not in self._shortlists:
            self._shortlists[key] = build_shortlist(search.target_pieces, direction)
            shortlist_size, vocab_size = len(self._shortlists[key]), len(direction.target_dictionary)
            logger.info(f"restricting the output to {shortlist_size:,} of {vocab_size:,} subwords")
        return direction.search_specials, self._shortlists[key]

    def _compute_costs(self, lengths: Iterable[int], beam: int) -> list[float]:
        """Return the share of a full batch that a sentence of each length occupies."""
        max_tokens = self.batching.max_tokens or _GPU_BATCH_TOKENS // beam
        if self.models[0].device.type == "cpu" and not (self.replicas and torch.cuda.is_available()):
            max_tokens = min(max_tokens, _CPU_BATCH_TOKENS // beam)
        min_cost = 1 / self.batching.batch_size if self.batching.batch_size else 0
        return [max(length / max_tokens, min_cost) for length in lengths]

    def _run_in_order(self, jobs: Sequence[Job], order: Sequence[int], on_progress: ProgressCallback) -> list[Any]:
        """Start `jobs` in the `order` of their indices, and return their results by index."""
        results = dict(zip(order, self._run_jobs([jobs[index] for index in order], on_progress), strict=True))
        return [results[index] for index in range(len(jobs))]

    def _run_jobs(self, jobs: Sequence[Job], on_progress: ProgressCallback) -> list[Any]:
        with self.reserve_workers() as workers:
            return run_jobs(workers, jobs, on_progress)
