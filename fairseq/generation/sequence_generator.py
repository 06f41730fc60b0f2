"""Beam search and sampling. The models and top-k run on the device; the few candidates are sorted on the host."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from fairseq.config.inference import SearchConfig
from fairseq.errors import UserError
from fairseq.generation.beam_allocation import advance_trackers, allocate_beams
from fairseq.generation.beams import Beams, Candidates, Sentence
from fairseq.generation.constraints import ConstraintTracker
from fairseq.generation.ensemble import combine_logits
from fairseq.generation.incremental_decoder import IncrementalDecoder
from fairseq.generation.logits_processors import SearchStep, create_logits_processors
from fairseq.generation.search_types import NO_FINITE_SCORES, Hypothesis, Results, SearchRequest
from fairseq.models.translation_model import TranslationModel
from fairseq.ops.transfer import to_device
from fairseq.text.dictionary import SpecialIds


class SequenceGenerator:
    """One batch, which sentences join and leave between steps. They must share a decoder and an output projection."""

    def __init__(
        self,
        models: Sequence[TranslationModel],
        config: SearchConfig,
        specials: SpecialIds,
        shortlist: np.ndarray | None = None,
    ) -> None:
        """`shortlist` restricts the output vocabulary to its ids, which must be sorted."""
        self.models, self.config, self.specials, self.shortlist = models, config, specials, shortlist
        self.backend, self.device = models[0].backend, models[0].device
        self.max_output_length = min(model.architecture.max_target_positions for model in models) - 1
        self._processors = create_logits_processors(config, specials, shortlist)
        self._decoder = IncrementalDecoder(models, shortlist)
        self._beams = Beams(config.beam)
        self._new_sentences: list[Sentence] = []

    @property
    def is_idle(self) -> bool:
        return not (self._beams.sentences or self._new_sentences)

    def generate(self, requests: Sequence[SearchRequest]) -> list[list[Hypothesis]]:
        """Return up to --beam hypotheses for each request, best first."""
        for index, request in enumerate(requests):
            self.add(index, request, self.config)
        results: dict[int, list[Hypothesis]] = {}
        while not self.is_idle:
            results.update(self.step())
        if not all(results.values()):
            raise UserError(NO_FINITE_SCORES)
        return [results[index] for index in range(len(requests))]

    def add(self, request_id: int, request: SearchRequest, length_config: SearchConfig) -> None:
        """The request joins at the next step. `length_config` supplies only its minimum and maximum length."""
        max_length = length_config.get_max_length(len(request.source), self.max_output_length)
        rng = np.random.default_rng(request.seed) if self.config.sampling else None
        tracker = ConstraintTracker(request.constraints) if request.constraints else None
        self._new_sentences.append(Sentence(request_id, request, length_config.min_len, max_length, rng, tracker))

    def cancel(self, ids: Collection[int]) -> None:
        self._new_sentences = [sentence for sentence in self._new_sentences if sentence.id not in ids]
        indices = [index for index, sentence in enumerate(self._beams.sentences) if sentence.id not in ids]
        if len(indices) < len(self._beams.sentences):
            self._select_sentences(np.array(indices, np.int64))

    def step(self) -> Results:
        """Append a token to each hypothesis, and return up to --beam hypotheses of each sentence that has finished."""
        # A caller's inference mode would disable the version counters that replay reads.
        with torch.inference_mode(False), torch.no_grad():
            if self._new_sentences:
                self._admit_sentences()
            candidates = self._propose_candidates(*self._compute_logits())
        beams, is_eos = self._beams, candidates.tokens == self.specials.eos
        self._finish_hypotheses(candidates, is_eos)
        continuations, is_active = self._select_continuations(candidates, is_eos, self._compute_min_scores(candidates))
        if beams.trackers:
            advance_trackers(beams, continuations, is_active)
        self._decoder.select_hypotheses(beams.append_tokens(continuations, is_active))
        if beams.row_counts.all():
            return []
        finished = [beams.sentences[index] for index in np.flatnonzero(beams.row_counts == 0)]
        self._select_sentences(np.flatnonzero(beams.row_counts))
        return [(sentence.id, sentence.hypotheses) for sentence in finished]

    def _admit_sentences(self) -> None:
        sentences, self._new_sentences = self._new_sentences, []
        self._beams.add_sentences(sentences)
        self._decoder.add_sentences([sentence.request for sentence in sentences])
        if (order := self._decoder.find_route_order()) is not None:
            self._select_sentences(order)

    def _select_sentences(self, indices: np.ndarray) -> None:
        self._decoder.select_hypotheses(self._beams.select_sentences(indices))
        self._decoder.select_sentences(indices)

    def _compute_logits(self) -> tuple[Tensor, Tensor]:
        """Return the processed logits, and the log-normalizers of the unprocessed ones."""
        beams = self._beams
        indices = np.arange(len(beams.sentences)).repeat(beams.row_counts)
        lengths = beams.lengths[indices]
        model_logits = self._decoder.compute_logits(beams.tokens[:, -1].copy(), lengths, beams.row_counts)
        logits = combine_logits(model_logits, self.config.temperature)
        normalizers = self.backend.compute_log_normalizers(logits)
        is_forced = np.zeros(len(indices), bool)
        step = SearchStep(beams.sentences, indices, lengths, beams.limits[indices], beams.tokens, is_forced)
        for process_logits in self._processors:
            process_logits(logits, step)
        return logits, normalizers

    def _propose_candidates(self, logits: Tensor, normalizers: Tensor) -> Candidates:
        propose = self._sample_candidates if self.config.sampling else self._find_best_candidates
        candidates = propose(logits, normalizers)
        if self.shortlist is None:
            return candidates
        return candidates._replace(tokens=self.shortlist[candidates.tokens])

    def _find_best_candidates(self, logits: Tensor, normalizers: Tensor) -> Candidates:
        """Return the best 2 * --beam candidates of each sentence, best first."""
        # At most one continuation of a hypothesis is </s>, so --beam + 1 of them are sufficient.
        top_logits, tokens = self.backend.find_top_k(logits, min(self.config.beam + 1, logits.shape[1]))
        candidates = self._beams.create_candidates(tokens, top_logits - normalizers[:, None])
        order = (-candidates.total_scores).argsort(1, kind="stable")
        selected = candidates.select_columns(order[:, : 2 * self.config.beam])
        if self._beams.trackers:
            allocate_beams(self._beams, candidates, selected, logits, normalizers, self.specials.eos)
        return selected

    def _sample_candidates(self, logits: Tensor, normalizers: Tensor) -> Candidates:
        """Sample one candidate for each hypothesis, and --beam candidates for the empty one of a new sentence."""
        beams, top_k, top_p = self._beams, self.config.sampling_topk, self.config.sampling_topp
        logits, tokens = logits.float(), None
        if top_k > 0 or top_p > 0:
            logits, tokens = logits.topk(min(top_k, logits.shape[1]) if top_k > 0 else logits.shape[1])
        probabilities = logits.softmax(1)
        if top_p > 0:
            probabilities = probabilities * (probabilities.cumsum(1) - probabilities < top_p)
        cumulative = probabilities.double().cumsum(1)
        uniforms = np.array([sentence.rng.random(self.config.beam) for sentence in beams.sentences if sentence.rng])
        quantiles = to_device(uniforms.repeat(beams.row_counts, 0), self.device) * cumulative[:, -1:]
        columns = torch.searchsorted(cumulative, quantiles, right=True).clamp_(max=logits.shape[1] - 1)
        token_scores = logits.gather(1, columns) - normalizers[:, None]
        candidates = beams.create_candidates(columns if tokens is None else tokens.gather(1, columns), token_scores)
        # Sample j continues hypothesis j, or hypothesis 0 in a new sentence.
        sample_indices = np.arange(self.config.beam)
        hypothesis_indices = np.where(beams.lengths[:, None] > 0, sample_indices, 0)
        return candidates.select_columns(hypothesis_indices * self.config.beam + sample_indices)

    def _finish_hypotheses(self, candidates: Candidates, is_eos: np.ndarray) -> None:
        """Store those of each sentence's best --beam candidates that end in </s>."""
        beams, config = self._beams, self.config
        is_finished = (is_eos & np.isfinite(candidates.total_scores))[:, : config.beam]
        for index, column in np.argwhere(is_finished).tolist():
            sentence, length = beams.sentences[index], int(beams.lengths[index])
            if len(hypotheses := sentence.hypotheses) == config.beam:
                continue
            row, start = candidates.parent_rows[index, column], beams.token_scores.shape[1] - length
            tokens = np.append(beams.tokens[row, start + 1 :], self.specials.eos)
            token_scores = np.append(beams.token_scores[row, start:], candidates.token_scores[index, column])
            score = float(candidates.total_scores[index, column]) / self._compute_length_penalty(length + 1)
            hypotheses.append(Hypothesis(tokens, token_scores, score, length == sentence.max_length))
            hypotheses.sort(key=lambda hypothesis: -hypothesis.score)
            if len(hypotheses) == config.beam:
                beams.cutoff_scores[index] = np.inf
            elif len(hypotheses) >= config.nbest:
                beams.cutoff_scores[index] = hypotheses[config.nbest - 1].score

    def _compute_min_scores(self, candidates: Candidates) -> np.ndarray:
        """Return the total score, [sentences], below which a candidate is pruned.

        The margin is measured from the --nbest-th best candidate, so that --nbest hypotheses remain. It grows with
        the length, because the final ranking is by score per token: with a constant margin, a hypothesis that repeats
        itself at almost no cost would prune every hypothesis that could finish.
        """
        cutoff_scores, lengths = self._beams.cutoff_scores, self._beams.lengths + 1.0
        if (threshold := self.config.beam_threshold) is None:
            return np.where(cutoff_scores == np.inf, np.inf, -np.inf)
        margins = (threshold * np.maximum(1, lengths / self.config.beam_threshold_length)).astype(np.float32)
        if self._beams.trackers:  # the candidates of different banks are not comparable
            margins[list(self._beams.trackers)] = np.inf
        return np.maximum(
            candidates.total_scores[:, self.config.nbest - 1] - margins,
            cutoff_scores * self._compute_length_penalty(lengths) - threshold,
        )

    def _select_continuations(
        self, candidates: Candidates, is_eos: np.ndarray, min_scores: np.ndarray
    ) -> tuple[Candidates, np.ndarray]:
        """Return each sentence's best --beam candidates, with </s> sorted last, and a mask of the active ones."""
        selected = candidates.select_columns(is_eos.argsort(1, kind="stable")[:, : self.config.beam])
        is_unpruned = np.isfinite(selected.total_scores) & (selected.total_scores >= min_scores[:, None])
        return selected, is_unpruned & (selected.tokens != self.specials.eos)

    def _compute_length_penalty[Length: (float, np.ndarray)](self, length: Length) -> Length:
        return length ** (0.0 if self.config.unnormalized else float(self.config.lenpen))
