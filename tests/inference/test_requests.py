"""`Engine.generate` and `Translator.translate`: heterogeneous requests in one call, and per-result warnings."""

import random
from itertools import product

import pytest
from inference_helpers import train_domain_adapters

from fairseq.config.inference import OutputConfig, SearchConfig, SentenceSplittingConfig
from fairseq.config.lang_pair import LangPair
from fairseq.inference.engine import GenerationRequest
from fairseq.inference.translation_requests import TranslationRequest
from fairseq.inference.translator import Translator
from fairseq.models.transformer import TransformerModel

DE_EN_PAIR = LangPair("de", "en")
ROUTES = [(DE_EN_PAIR, "news"), (DE_EN_PAIR, "law"), (DE_EN_PAIR, "none"), (LangPair("de", "fa"), "none")]
GREEDY_SEARCH = SearchConfig(beam=1)
SEARCH_CONFIGS = [
    SearchConfig(beam=1, max_len_b=2),
    SearchConfig(beam=3, nbest=2, max_len_b=30, lenpen=0.5),
    SearchConfig(beam=2, min_len=25, max_len_b=30, no_repeat_ngram_size=2),
    SearchConfig(beam=2, nbest=2, max_len_b=30, sampling=True, temperature=2.0),
]


@pytest.fixture(scope="module")
def domain_engine(data, parent, tmp_path_factory):
    """The parent model with adapters for the domains news and law."""
    directory = tmp_path_factory.mktemp("domains")
    for seed, domain in enumerate(("news", "law")):
        train_domain_adapters(data, parent, directory, domain, f"--adapter-latent-size 8 --seed {seed}")
    return TransformerModel.from_pretrained(parent, adapters=sorted(directory.glob("*.safetensors")), cpu=True)._engine


@pytest.fixture
def mixed_requests(domain_engine, german_sentences):
    """Every combination of two sentences, `ROUTES` and `SEARCH_CONFIGS`, shuffled."""
    requests = [
        TranslationRequest(text, domain_engine.get_direction(*route), search)
        for text, route, search in product(german_sentences[:2], ROUTES, SEARCH_CONFIGS)
    ]
    random.Random(0).shuffle(requests)
    return requests


def create_translator(engine):
    return Translator(engine, OutputConfig(), "the input", SentenceSplittingConfig())


def create_generation_request(request, sample_index):
    text, direction, search, *_ = request
    token_ids = direction.source_dictionary.encode(direction.tokenize([text]))
    [source] = direction.framing.frame_source(token_ids).to_arrays()
    return GenerationRequest(direction, source, search, sample_index)


def test_one_generate_call_matches_separate_calls(domain_engine, mixed_requests):
    requests = [create_generation_request(request, index) for index, request in enumerate(mixed_requests)]
    results = domain_engine.generate(requests)
    for request, hypotheses in zip(requests, results, strict=True):
        [expected_hypotheses] = domain_engine.generate([request])
        assert len(hypotheses) == request.search.nbest
        for actual, expected in zip(hypotheses, expected_hypotheses, strict=True):
            assert actual.tokens.tolist() == expected.tokens.tolist()
            assert actual.score == pytest.approx(expected.score, abs=1e-4)
            assert actual.is_truncated == expected.is_truncated
    # The scores are distinct only if every request's direction, domain and search config took effect.
    assert len({hypotheses[0].score for hypotheses in results}) == len(requests)


def test_one_translate_call_matches_separate_calls(domain_engine, mixed_requests):
    translator = create_translator(domain_engine)  # shared, because the line index seeds sampling
    expected = [translator.translate([request])[0] for request in mixed_requests]
    assert create_translator(domain_engine).translate(mixed_requests) == expected
    assert len({result.text for result in expected}) > len(ROUTES) * len(SEARCH_CONFIGS) / 2
    assert {bool(result.warnings) for result in expected} == {False, True}


def test_each_result_has_only_its_own_warnings(parent, german_sentences):
    engine = TransformerModel.from_pretrained(parent, skip_invalid_size_inputs_valid_test=True)._engine
    direction, sentence = engine.get_direction(DE_EN_PAIR), german_sentences[0]
    truncated_warning = "the translation was truncated at the maximum length"
    unknown_warning = "the model generated <unk>, which was removed"
    cases = [
        (sentence, SearchConfig(beam=1, max_len_b=2), (truncated_warning,)),
        (sentence, GREEDY_SEARCH, ()),
        ("a " * 2000, GREEDY_SEARCH, ("the line exceeds the model's length limit, and was skipped",)),
        (sentence, SearchConfig(beam=1, max_len_b=3, unkpen=-100), (truncated_warning, unknown_warning)),
        ("", GREEDY_SEARCH, ()),
        (sentence, GREEDY_SEARCH, ()),
    ]
    requests = [TranslationRequest(text, direction, search) for text, search, _ in cases]
    results = create_translator(engine).translate(requests)
    assert [result.warnings for result in results] == [expected_warnings for _, _, expected_warnings in cases]
    assert results[2].text == ""
