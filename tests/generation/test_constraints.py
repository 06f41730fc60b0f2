"""Constrained search, on random models and constraints."""

from itertools import permutations, product

import numpy as np
import pytest
from random_models import PAIR, build_random_model, draw_sentences

from fairseq.config.inference import SearchConfig
from fairseq.data.examples import Examples
from fairseq.generation.constraints import Constraints
from fairseq.generation.search_types import SearchRequest
from fairseq.generation.sequence_generator import SequenceGenerator
from fairseq.generation.sequence_scorer import score_examples
from fairseq.text.dictionary import EOS, SpecialIds
from fairseq.utils.ragged import Ragged

NO_PREFIX = np.zeros(0, np.int64)


def contains_in_order(tokens, phrases):
    text, offset = bytes(tokens), 0
    for phrase in phrases:
        if (index := text.find(bytes(phrase), offset)) < 0:
            return False
        offset = index + len(phrase)
    return True


def meets_constraints(tokens, constraints):
    orders = [constraints.phrases] if constraints.is_ordered else permutations(constraints.phrases)
    return any(contains_in_order(tokens, phrases) for order in orders for phrases in product(*order))


def draw_constraints(random, vocabulary_size):
    def draw_phrase():
        return tuple(random.integers(4, vocabulary_size, random.integers(1, 4)).tolist())

    phrases = [tuple(draw_phrase() for _ in range(random.integers(1, 3))) for _ in range(random.integers(1, 4))]
    return Constraints(tuple(phrases), bool(random.integers(2)))


def score_targets(model, source, targets):
    return score_examples(
        [model], Examples(PAIR, Ragged.from_arrays([source] * len(targets)), Ragged.from_arrays(targets), EOS)
    )


@pytest.mark.parametrize("seed", range(8))
def test_hypotheses_meet_constraints_with_true_scores_and_leave_other_sentences_unchanged(seed):
    random, vocabulary_size = np.random.default_rng(seed), (7, 30)[seed % 2]
    model = build_random_model("reference", seed, vocabulary_size)
    config = SearchConfig(beam=(1, 2, 5, 3)[seed // 2], max_len_b=16, beam_threshold=1.0 if seed % 3 == 0 else None)
    requests = [
        SearchRequest(
            source, NO_PREFIX, (), PAIR, EOS, draw_constraints(random, vocabulary_size) if index % 3 else None
        )
        for index, source in enumerate(draw_sentences(random, 9, vocabulary_size))
    ]
    generator = SequenceGenerator([model], config, SpecialIds())
    for request, hypotheses in zip(requests, generator.generate(requests), strict=True):
        [expected] = generator.generate([request])
        assert [best.tokens.tolist() for best in hypotheses] == [best.tokens.tolist() for best in expected]
        if request.constraints:
            assert all(meets_constraints(best.tokens.tolist(), request.constraints) for best in hypotheses)
        rescored = score_targets(model, request.source, [hypothesis.tokens for hypothesis in hypotheses])
        assert [best.score for best in hypotheses] == pytest.approx([best.score for best in rescored], abs=1e-4)


@pytest.mark.parametrize("is_ordered", [False, True])
def test_wide_beam_finds_the_best_translation_that_meets_the_constraints(is_ordered):
    model, source = build_random_model("reference", 3, 6), np.array([4, 5, EOS])
    constraints = Constraints((((5, 4),), ((3,), (4, 4))), is_ordered)
    all_tokens = (tokens for length in range(5) for tokens in product([0, 3, 4, 5], repeat=length))
    targets = [np.array([*tokens, EOS]) for tokens in all_tokens if meets_constraints(tokens, constraints)]
    expected = max(score_targets(model, source, targets), key=lambda hypothesis: hypothesis.score)
    generator = SequenceGenerator([model], SearchConfig(beam=400, max_len_b=4), SpecialIds())
    [hypotheses] = generator.generate([SearchRequest(source, NO_PREFIX, (), PAIR, EOS, constraints)])
    assert hypotheses[0].tokens.tolist() == expected.tokens.tolist()


def test_constraints_beyond_the_maximum_length_give_a_truncated_translation():
    generator = SequenceGenerator([build_random_model("reference", 0, 9)], SearchConfig(max_len_b=2), SpecialIds())
    request = SearchRequest(np.array([4, EOS]), NO_PREFIX, (), PAIR, EOS, Constraints((((5, 6, 7),),)))
    [hypotheses] = generator.generate([request])
    assert hypotheses
    assert all(hypothesis.is_truncated for hypothesis in hypotheses)
