"""The device's beam search against the host's, on the reference back end, with seeded random models and config."""

import numpy as np
import pytest
import torch
from helpers import CUDA_DEVICE
from random_models import PAIR, ROUTES, T5_SIZES, build_random_model, draw_sentences

from fairseq.config.inference import SearchConfig
from fairseq.errors import UserError
from fairseq.generation.device_search import cache
from fairseq.generation.device_search.scheduler import SearchScheduler
from fairseq.generation.search_types import SearchRequest
from fairseq.generation.sequence_generator import SequenceGenerator
from fairseq.text.dictionary import SPECIAL_SYMBOLS, Dictionary

SPECIALS, NO_PREFIX = Dictionary(SPECIAL_SYMBOLS).specials, np.zeros(0, np.int64)
SCALE = 20 if CUDA_DEVICE.type == "cuda" else 1  # the interpreter takes 50 ms for one step of one sentence


def search_on_host(model, requests, config, shortlist=None):
    generator = SequenceGenerator([model], config, SPECIALS, shortlist)
    return [generator.generate([request])[0][: config.nbest] for request in requests]


def assert_same_results(actual, expected):
    for actual_hypotheses, reference in zip(actual, expected, strict=True):
        assert [(best.tokens.tolist(), best.is_truncated) for best in actual_hypotheses] == [
            (best.tokens.tolist(), best.is_truncated) for best in reference
        ]
        for hypothesis, other in zip(actual_hypotheses, reference, strict=True):
            assert hypothesis.score == pytest.approx(other.score, rel=1e-4, abs=1e-4)
            assert hypothesis.token_scores == pytest.approx(other.token_scores, abs=1e-4)


@pytest.mark.parametrize(
    ("seed", "vocabulary_size", "config"),
    [
        (0, 12, SearchConfig(beam=5, nbest=5, max_len_b=9)),
        (1, 300, SearchConfig(beam=1, max_len_a=0.5, max_len_b=2)),
        (2, 12, SearchConfig(beam=3, nbest=2, lenpen=0.4, unkpen=-1.5, min_len=3, max_len_b=8, temperature=1.7)),
        (3, 12, SearchConfig(beam=5, nbest=2, beam_threshold=1.0, max_len_b=9)),
        (4, 6, SearchConfig(beam=16, nbest=16, unnormalized=True, min_len=0, max_len_b=3)),
        (5, 9000, SearchConfig(beam=2, max_len_b=2)),
        (6, 12, SearchConfig(beam=4, nbest=2, beam_threshold=0.3, lenpen=1.5, min_len=18, max_len_b=20)),
    ],
)
def test_hypotheses_match_host_search(seed, vocabulary_size, config):
    random, sizes = np.random.default_rng(seed), {"decoder_normalize_before": seed % 2 == 1}
    sources = draw_sentences(random, 4 * SCALE, vocabulary_size, max_length=40)
    requests = [
        SearchRequest(
            source, random.integers(3, vocabulary_size, index % 3), (), ROUTES[index % 4 if seed % 3 == 0 else 1]
        )
        for index, source in enumerate(sources)
    ]
    expected = search_on_host(build_random_model("reference", seed, vocabulary_size, **sizes), requests, config)
    scheduler = SearchScheduler(build_random_model("cuda", seed, vocabulary_size, **sizes), config.beam)
    scheduler.max_sentences = 3 * SCALE
    assert_same_results(scheduler.generate(requests, config, lambda _: (SPECIALS, None)), expected)


def test_shortlist_and_multi_page_translation_match_host_search():
    random, config = np.random.default_rng(0), SearchConfig(beam=2, nbest=2, min_len=66, max_len_b=68)
    shortlist, sizes = np.array([0, 1, 2, 3, 7, 8, 15, 29]), {"decoder_layers": 2 if SCALE > 1 else 1}
    requests = [SearchRequest(source, np.array([15]), (), PAIR) for source in draw_sentences(random, SCALE, 30)]
    expected = search_on_host(build_random_model("reference", 0, 30, **sizes), requests, config, shortlist)
    scheduler = SearchScheduler(build_random_model("cuda", 0, 30, **sizes), config.beam)
    assert_same_results(scheduler.generate(requests, config, lambda _: (SPECIALS, shortlist)), expected)


def test_sentences_join_a_running_search_with_different_configs():
    random, reference = np.random.default_rng(1), build_random_model("reference", 1, 12)
    scheduler, expected, actual = SearchScheduler(build_random_model("cuda", 1, 12), beam=2), {}, {}
    # The second submission makes the slots, the length tables and the routes grow.
    for count, route, config in [
        (1, ROUTES[1], SearchConfig(beam=2, min_len=9, max_len_b=10)),
        (17, ROUTES[2], SearchConfig(beam=2, nbest=2, max_len_b=1)),
        (1, ROUTES[3], SearchConfig(beam=2, lenpen=0, beam_threshold=0.1, max_len_b=300)),
    ]:
        requests = [SearchRequest(source, NO_PREFIX, (), route) for source in draw_sentences(random, count, 12)]
        ids = scheduler.submit(requests, config, lambda _: (SPECIALS, None))
        expected |= zip(ids, search_on_host(reference, requests, config), strict=True)
        actual |= scheduler.step()
    assert 0 not in actual
    assert 1 in actual
    while not scheduler.is_idle:
        actual |= scheduler.step()
    assert_same_results([actual[request_id] for request_id in expected], expected.values())


def test_cancelled_sentences_leave_and_a_stream_does_not_starve_another_group():
    random, config = np.random.default_rng(1), SearchConfig(beam=2, min_len=5, max_len_b=5)
    scheduler, shortlist = SearchScheduler(build_random_model("cuda", 1, 12), beam=2), np.arange(8)
    requests = [SearchRequest(source, NO_PREFIX, (), PAIR) for source in draw_sentences(random, 4, 12)]
    scheduler.submit(requests[:2], config, lambda _: (SPECIALS, None))
    scheduler.step()
    scheduler.cancel({0})
    scheduler.submit(requests[2:3], config, lambda _: (SPECIALS, shortlist))
    scheduler.submit(requests[3:], config, lambda _: (SPECIALS, None))
    actual = {}
    while not scheduler.is_idle:
        actual |= scheduler.step()
    assert list(actual) == [1, 2, 3]
    assert_same_results([actual[1]], search_on_host(build_random_model("reference", 1, 12), requests[1:2], config))


def test_preempted_sentences_restart(monkeypatch):
    model = build_random_model("cuda", 2, 200)
    scheduler, config = SearchScheduler(model, beam=8), SearchConfig(beam=8, max_len_b=13)
    monkeypatch.setattr(cache, "get_free_memory", lambda _: 0)
    requests = [SearchRequest(np.array([5 + index, 2]), np.arange(10, 22), (), PAIR) for index in range(2)]
    scheduler._get_cache().reserve_pages(8, required_count=8)  # each is expected to need 4 pages, and needs 5
    encoded, encode = [], scheduler._encode
    monkeypatch.setattr(
        scheduler, "_encode", lambda group, slots, *arguments: (encoded.extend(slots), encode(group, slots, *arguments))
    )
    actual = scheduler.generate(requests, config, lambda _: (SPECIALS, None))
    assert len(encoded) == 3
    assert_same_results(actual, search_on_host(build_random_model("reference", 2, 200), requests, config))


def test_weights_with_nan_are_an_error_and_leave_the_scheduler_usable():
    model, config = build_random_model("cuda", 0, 12), SearchConfig(beam=2, max_len_b=3)
    model.encoder.embed_tokens.weight.data[5] = torch.nan
    scheduler, (bad, good) = (
        SearchScheduler(model, 2),
        ([SearchRequest(np.array([token, 2]), NO_PREFIX, (), PAIR)] for token in (5, 6)),
    )
    with pytest.raises(UserError, match="no finite scores"):
        scheduler.generate(bad, config, lambda _: (SPECIALS, None))
    expected = search_on_host(build_random_model("reference", 0, 12), good, config)
    assert_same_results(scheduler.generate(good, config, lambda _: (SPECIALS, None)), expected)


def test_t5_hypotheses_match_host_search():
    config, sizes = SearchConfig(beam=3, nbest=3, min_len=6, max_len_b=7), T5_SIZES | {"head_dim": 16}
    sources = draw_sentences(np.random.default_rng(0), 2 * SCALE, 12)
    requests = [SearchRequest(source, NO_PREFIX, (), ROUTES[1]) for source in sources]
    expected = search_on_host(build_random_model("reference", 0, 12, **sizes), requests, config)
    scheduler = SearchScheduler(build_random_model("cuda", 0, 12, **sizes), config.beam)
    assert_same_results(scheduler.generate(requests, config, lambda _: (SPECIALS, None)), expected)
