"""Sentences that join and leave a running search get the hypotheses that they get alone, in bounded memory."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from random_models import PAIR, ROUTES, build_random_model, draw_sentences

from fairseq.config.inference import SearchConfig
from fairseq.data.routed_pair import AdapterSegment
from fairseq.generation import incremental_decoder
from fairseq.generation.host_search import HostSearch
from fairseq.generation.search_types import SearchRequest
from fairseq.generation.sequence_generator import SequenceGenerator
from fairseq.modules.backend_module import set_backend
from fairseq.modules.transformer_layer import AdapterLayer
from fairseq.text.dictionary import SpecialIds

VOCABULARY_SIZE, SPECIALS, NO_PREFIX = 14, SpecialIds(), np.zeros(0, np.int64)
CONFIGS = [
    SearchConfig(beam=3, nbest=3),
    SearchConfig(beam=1),
    SearchConfig(beam=4, nbest=2, beam_threshold=1.0, lenpen=0.5),
    SearchConfig(beam=2, no_repeat_ngram_size=1),
    SearchConfig(beam=3, no_repeat_ngram_size=2, unnormalized=True),
    SearchConfig(beam=3, nbest=3, sampling=True, sampling_topk=5),
]


def build_model(backend, seed):
    return build_random_model(backend, seed, VOCABULARY_SIZE, encoder_embed_dim=32)  # the CPU kernels take this width


def search_alone(model, request, config):
    return SequenceGenerator([model], config, SPECIALS).generate([request])[0][: config.nbest]


def assert_same_hypotheses(actual, expected):
    assert [(best.tokens.tolist(), best.is_truncated) for best in actual] == [
        (best.tokens.tolist(), best.is_truncated) for best in expected
    ]
    for hypothesis, other in zip(actual, expected, strict=True):
        assert hypothesis.token_scores == pytest.approx(other.token_scores, abs=1e-4)
        assert hypothesis.score == pytest.approx(other.score, abs=1e-4)


@pytest.mark.parametrize("seed", range(len(CONFIGS)))
def test_random_arrivals_and_cancellations_do_not_change_hypotheses(seed):
    random, model = np.random.default_rng(seed), build_model("reference" if seed == 1 else "cpu", seed)
    search, submitted, actual = HostSearch([model]), {}, {}
    for step_index in range(25):
        for source in draw_sentences(random, random.integers(3), VOCABULARY_SIZE):
            config = replace(
                CONFIGS[seed if random.random() < 0.7 else random.integers(len(CONFIGS))],
                min_len=int(random.integers(6)),
                max_len_b=int(random.integers(9)),
            )
            prefix = random.integers(4, VOCABULARY_SIZE, random.integers(3))
            request = SearchRequest(source, prefix, (seed, step_index), ROUTES[random.integers(len(ROUTES))])
            [request_id] = search.submit([request], config, lambda _: (SPECIALS, None))
            submitted[request_id] = request, config
        if random.random() < 0.2 and (unfinished_ids := sorted(submitted.keys() - actual.keys())):
            del submitted[cancelled_id := int(random.choice(unfinished_ids))]
            search.cancel({cancelled_id})
        actual |= search.step()
    while not search.is_idle:
        actual |= search.step()
    assert actual.keys() == submitted.keys()
    for request_id, (request, config) in submitted.items():
        assert_same_hypotheses(actual[request_id], search_alone(model, request, config))


def install_adapter(model, name):
    for layer in model.decoder.layers:
        layer.adapters[name] = adapter = AdapterLayer(model.decoder.shape.width, 16).eval()
        for parameter in adapter.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
    set_backend(model, model.backend)
    return replace(PAIR, decoder_segments=(AdapterSegment((name,)),))


@pytest.mark.parametrize("name_count", [8, 1000])
def test_endless_stream_of_changing_adapters_has_bounded_state(name_count, monkeypatch):
    """With 8 names, each is given to new weights while the batch keeps running."""
    monkeypatch.setattr(incremental_decoder, "_MAX_UNUSED_ROUTES", 10)
    random, model, config = (
        np.random.default_rng(0),
        build_model("cpu", 0),
        SearchConfig(beam=2, min_len=3, max_len_b=3),
    )
    for layer in model.decoder.layers:
        del layer.adapters["b"], layer.adapters["c"]
    generator, requests, sizes = SequenceGenerator([model], config, SPECIALS), [], []
    for index, source in enumerate(draw_sentences(random, 70, VOCABULARY_SIZE)):
        route = ROUTES[index] if index < 2 else install_adapter(model, f"client{index % name_count}")
        requests.append(SearchRequest(source, NO_PREFIX, (), route))
        generator.add(index, requests[index], config)
        for request_id, hypotheses in generator.step():
            assert_same_hypotheses(hypotheses[:1], search_alone(model, requests[request_id], config))
        cache = generator._decoder._members[0].cache
        sizes.append((len(cache._pools[0]), len(cache.encoder_kv[0]), len(generator._decoder._routes)))
    assert (np.max(sizes, 0) <= [140, 100, 14]).all()  # without compaction: 490 rows, 450 rows and 70 routes
