"""Mask-predict (Ghazvininejad et al. 2019): predict all tokens in parallel, then re-predict the least probable."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq.config.inference import SearchConfig
from fairseq.config.model import LENGTH_CLASS_COUNT
from fairseq.data.noise import select_lowest
from fairseq.data.routed_pair import RoutedPair
from fairseq.errors import UserError
from fairseq.generation.ensemble import combine_logits
from fairseq.generation.search_types import NO_FINITE_SCORES, Hypothesis, SearchRequest
from fairseq.models.batch import PackedTokens
from fairseq.models.mask_predict_model import MaskPredictModel
from fairseq.modules.multihead_attention import EncoderKV
from fairseq.ops.layout import Layout
from fairseq.ops.transfer import to_device
from fairseq.utils.ragged import Ragged, compute_offsets, compute_positions

_MAX_LOGITS_PER_CHUNK = 1 << 24
_MIN_ROWS_PER_CHUNK = 256


class LengthCandidates(NamedTuple):
    """Packed translations, one for each predicted length. Those of one request are adjacent."""

    request_indices: np.ndarray  # [candidates]
    lengths: np.ndarray  # [candidates]
    tokens: np.ndarray  # [sum of lengths]
    token_scores: np.ndarray  # [sum of lengths]: log-probabilities from the last iteration that predicted each token


class Iteration(NamedTuple):
    tokens: np.ndarray  # [sum of lengths], after the iteration
    is_active: np.ndarray  # [candidates]: whether the iteration decoded the candidate


class MaskPredictGenerator:
    def __init__(self, models: Sequence[MaskPredictModel], config: SearchConfig) -> None:
        self.models, self.config, self.device = models, config, models[0].device
        self.dictionary, self.backend = models[0].target_dictionary, models[0].backend
        self.max_output_length = min(model.architecture.max_target_positions for model in models) - 1

    @torch.no_grad()
    def generate(self, requests: Sequence[SearchRequest]) -> list[list[Hypothesis]]:
        """Return a hypothesis for each of a request's --beam most probable lengths, best first."""
        lang_pair = requests[0].lang_pair  # a mask-predict model has only one direction
        source = PackedTokens.from_ragged(Ragged.from_arrays([request.source for request in requests]), self.device)
        encoder_kvs, length_logits = zip(
            *(model.encode_source(source, lang_pair=lang_pair) for model in self.models), strict=True
        )
        length_scores = combine_logits(length_logits).log_softmax(1).cpu().numpy()
        candidates = self._create_masked_candidates(length_scores, source.layout.lengths)
        history = self._refine_candidates(candidates, encoder_kvs, lang_pair=lang_pair)
        if not np.isfinite(candidates.token_scores).all():
            raise UserError(NO_FINITE_SCORES)
        return self._create_hypotheses(candidates, length_scores, history)

    def _create_masked_candidates(self, length_scores: np.ndarray, source_lengths: np.ndarray) -> LengthCandidates:
        if np.isnan(length_scores).any():
            raise UserError(NO_FINITE_SCORES)
        token_counts = np.arange(LENGTH_CLASS_COUNT) - 1  # a length class includes the final </s>
        max_lengths = np.array(
            [[self.config.get_max_length(length, self.max_output_length)] for length in source_lengths]
        )
        is_in_range = (token_counts >= np.minimum(self.config.min_len, max_lengths)) & (token_counts <= max_lengths)
        length_scores = np.where(is_in_range, length_scores, -np.inf)
        best_lengths = (-length_scores).argsort(1, kind="stable")[:, : self.config.beam]
        is_allowed = np.isfinite(np.take_along_axis(length_scores, best_lengths, 1))
        lengths = best_lengths[is_allowed]
        tokens = np.full(lengths.sum(), self.dictionary.mask)
        return LengthCandidates(is_allowed.nonzero()[0], lengths, tokens, np.zeros(len(tokens), np.float32))

    def _refine_candidates(
        self, candidates: LengthCandidates, encoder_kvs: Sequence[list[EncoderKV]], *, lang_pair: RoutedPair
    ) -> list[Iteration]:
        """Update `candidates` in place until they converge. Return the iterations if --retain-iter-history is set."""
        _, lengths, tokens, token_scores = candidates
        offsets, max_iterations = compute_offsets(lengths), self.config.mask_pred_iter
        is_masked = np.ones(len(tokens), bool)
        history = []
        for iteration in range(1, max_iterations + 1):
            previous_tokens, is_active = tokens.copy(), np.logical_or.reduceat(is_masked, offsets)
            if not is_active.any():
                break
            tokens[is_masked], token_scores[is_masked] = self._predict_masked_tokens(
                candidates, is_masked, is_active, encoder_kvs, lang_pair=lang_pair
            )
            if self.config.retain_iter_history:
                history.append(Iteration(tokens.copy(), is_active))
            # Early iterations have little context and often agree even on repeated tokens, which is not convergence.
            is_unstable = (tokens != previous_tokens) | (tokens == np.roll(tokens, 1))
            mask_counts = lengths * (max_iterations - iteration) // max_iterations
            mask_counts = np.where(np.logical_or.reduceat(is_unstable, offsets), mask_counts, 0)
            is_masked = select_lowest(token_scores, lengths, mask_counts)
        return history

    def _predict_masked_tokens(
        self,
        candidates: LengthCandidates,
        is_masked: np.ndarray,
        is_active: np.ndarray,
        encoder_kvs: Sequence[list[EncoderKV]],
        *,
        lang_pair: RoutedPair,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the most probable token at each masked index, and its score. Only active candidates are decoded."""
        lengths, is_active_token = candidates.lengths[is_active], is_active.repeat(candidates.lengths)
        input_tokens = np.where(is_masked, self.dictionary.mask, candidates.tokens)[is_active_token]
        inputs = PackedTokens.from_ragged(Ragged(input_tokens, lengths), self.device)
        # The candidates of one request attend to its source as a single sequence of queries.
        request_indices, first_indices = np.unique(candidates.request_indices[is_active], return_index=True)
        query_layout = Layout.from_lengths(np.add.reduceat(lengths, first_indices), self.device)
        source_layout = encoder_kvs[0][0].layout
        assert isinstance(source_layout, Layout)
        key_layout = source_layout.select(request_indices)
        is_masked_row = is_masked[is_active_token]
        masked_rows = to_device(np.flatnonzero(is_masked_row), self.device)
        model_states = []
        for model, encoder_kv in zip(self.models, encoder_kvs, strict=True):
            active_kv = [replace(layer_kv, layout=key_layout, query_layout=query_layout) for layer_kv in encoder_kv]
            states = model.decoder(inputs, active_kv, lang_pair=lang_pair)
            model_states.append(model.decoder.apply_head(states[masked_rows]))
        is_last = (compute_positions(lengths) == lengths.repeat(lengths) - 1)[is_masked_row]
        chunk_size = max(_MAX_LOGITS_PER_CHUNK // len(self.dictionary), _MIN_ROWS_PER_CHUNK)
        chunks = [slice(start, start + chunk_size) for start in range(0, len(is_last), chunk_size)]
        results = [
            self._find_best_tokens([states[chunk] for states in model_states], is_last[chunk]) for chunk in chunks
        ]
        tokens, token_scores = zip(*results, strict=True)
        return torch.cat(tokens).cpu().numpy(), torch.cat(token_scores).cpu().numpy()

    def _find_best_tokens(self, model_states: list[Tensor], is_last: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return tokens and scores: </s> where `is_last` is set, and elsewhere the best non-special token."""
        model_logits = [
            model.decoder.output_projection(states) for model, states in zip(self.models, model_states, strict=True)
        ]
        logits = combine_logits(model_logits, self.config.temperature)
        specials, normalizers = self.dictionary.specials, self.backend.compute_log_normalizers(logits)
        eos_logits, is_eos = logits[:, specials.eos].to(torch.float32, copy=True), to_device(is_last, self.device)
        for token in (specials.bos, specials.pad, specials.eos, self.dictionary.mask):
            logits[:, token] = -math.inf
        logits[:, specials.unk] -= self.config.unkpen
        best_logits, tokens = self.backend.find_top_k(logits, 1)
        token_scores = torch.where(is_eos, eos_logits, best_logits[:, 0]) - normalizers
        return tokens[:, 0].masked_fill(is_eos, specials.eos), token_scores

    def _create_hypotheses(
        self, candidates: LengthCandidates, length_scores: np.ndarray, history: Sequence[Iteration]
    ) -> list[list[Hypothesis]]:
        results: list[list[Hypothesis]] = [[] for _ in length_scores]
        spans = zip(candidates.request_indices, compute_offsets(candidates.lengths), candidates.lengths, strict=True)
        for candidate_index, (request_index, offset, length) in enumerate(spans):
            span = slice(offset, offset + length)
            token_scores = candidates.token_scores[span]
            total_score = token_scores.sum() + self.config.length_weight * length_scores[request_index, length]
            length_penalty = 1 if self.config.unnormalized else ((5 + length) / 6) ** self.config.lenpen
            score = float(total_score / length_penalty)
            token_history = [tokens[span] for tokens, is_active in history if is_active[candidate_index]]
            hypothesis = Hypothesis(candidates.tokens[span], token_scores, score, iteration_history=token_history)
            results[request_index].append(hypothesis)
        return [sorted(hypotheses, key=lambda hypothesis: -hypothesis.score) for hypotheses in results]
