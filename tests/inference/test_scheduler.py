"""`Scheduler`: concurrent callers share batches, and each gets the results of the offline engine."""

import os
import signal
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import pytest
import torch

from fairseq.config.inference import OutputConfig, SearchConfig, SentenceSplittingConfig
from fairseq.config.lang_pair import LangPair
from fairseq.errors import UserError
from fairseq.inference.engine import GenerationRequest
from fairseq.inference.scheduler import Scheduler, SchedulerClosedError
from fairseq.inference.translation_requests import TranslationRequest
from fairseq.inference.translator import Translator
from fairseq.models.transformer import TransformerModel

SEARCH = SearchConfig(beam=2, max_len_b=12)
ENDLESS_SEARCH = SearchConfig(beam=2, min_len=200, max_len_b=200)
TIMEOUT_SECONDS = 120


def load_engine(path, **keywords):
    return TransformerModel.from_pretrained(path, cpu=True, **keywords)._engine


@pytest.fixture(scope="module")
def engine(adapted):
    return load_engine(adapted, batch_size=8)


@pytest.fixture(autouse=True)
def _use_two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


def create_requests(engine, texts, search=SEARCH, target="en"):
    direction = engine.get_direction(LangPair("de", target))
    sources = direction.framing.frame_source(direction.source_dictionary.encode(direction.tokenize(texts)))
    return [GenerationRequest(direction, source, search) for source in sources.to_arrays()]


def get_best_tokens(results):
    return [hypotheses[0].tokens.tolist() for hypotheses in results]


def test_concurrent_translators_match_the_offline_engine(engine, german_sentences):
    def translate(any_engine, index):
        direction = any_engine.get_direction(LangPair("de", ("en", "fa")[index % 2]))
        output = OutputConfig(replace_unk="" if index % 3 == 0 else None)  # adds a scoring job
        requests = [TranslationRequest(text, direction, SEARCH) for text in german_sentences[index : 2 * index + 1]]
        return Translator(any_engine, output, "text", SentenceSplittingConfig()).translate(requests)

    expected = [translate(engine, index) for index in range(8)]
    with Scheduler(engine) as scheduler, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda index: translate(scheduler.create_engine(), index), range(8))) == expected
        assert scheduler.queue_length == 0
    with pytest.raises(SchedulerClosedError):
        translate(scheduler.create_engine(), 0)


def test_short_request_overtakes_a_document_that_is_then_cancelled(engine, german_sentences):
    with Scheduler(engine) as scheduler, ThreadPoolExecutor(1) as pool:
        document_engine = scheduler.create_engine()
        document = create_requests(engine, german_sentences[:1] * 500, ENDLESS_SEARCH)
        futures, call = scheduler.submit(document), pool.submit(document_engine.generate, document)
        [short_future] = scheduler.submit(create_requests(engine, german_sentences[:1]))
        assert short_future.result(TIMEOUT_SECONDS)
        assert not any(future.done() for future in futures[20:])
        assert scheduler.queue_length >= 470
        document_engine.cancel()
        assert all(future.cancel() for future in futures if not future.done())
        assert not wait(futures, TIMEOUT_SECONDS).not_done
        with pytest.raises(CancelledError):
            call.result(TIMEOUT_SECONDS)
    assert (scheduler.queue_length, scheduler.running_count) == (0, 0)


def test_failures_reach_only_their_own_requests(adapted, german_sentences):
    engine = load_engine(adapted)
    requests = create_requests(engine, german_sentences[:6])
    expected = get_best_tokens(engine.generate(requests))
    out_of_range = requests[0]._replace(source=requests[0].source + 10**6)

    @torch.no_grad()
    def corrupt_adapter(models):
        for parameter in models[0].named_adapter_parameters({"fa"}).values():
            parameter.fill_(torch.nan)

    with Scheduler(engine) as scheduler:
        scheduler.configure_models(corrupt_adapter)
        futures = scheduler.submit(
            [*create_requests(engine, german_sentences[:1], target="fa"), out_of_range, *requests]
        )
    assert "no finite scores" in str(futures[0].exception(0))
    assert isinstance(futures[1].exception(0), IndexError)
    assert get_best_tokens(future.result(0) for future in futures[2:]) == expected


def test_close_without_drain_cancels_unfinished_requests(engine, german_sentences):
    scheduler = Scheduler(engine)
    futures = scheduler.submit(create_requests(engine, german_sentences[:1] * 100, ENDLESS_SEARCH))
    scheduler.close(drain=False)
    assert all(future.done() for future in futures)
    assert futures[-1].cancelled()


def test_replicas_serve_until_the_last_one_exits(engine, adapted, german_sentences):
    replicated_engine = load_engine(adapted, distributed_world_size=2, batch_size=2)
    requests = create_requests(engine, german_sentences[:8])
    expected = get_best_tokens(engine.generate(requests))
    with Scheduler(replicated_engine) as scheduler:
        first_process, second_process = replicated_engine.replicas._pool._workers.values()
        first_process.terminate()  # as when SIGTERM reaches the whole process group, and the server drains
        assert get_best_tokens(scheduler.create_engine().generate(requests)) == expected
        os.kill(first_process.pid, signal.SIGKILL)
        assert {type(future.exception(TIMEOUT_SECONDS)) for future in scheduler.submit(requests)} == {
            UserError,
            type(None),
        }
        assert get_best_tokens(scheduler.create_engine().generate(requests)) == expected
        os.kill(second_process.pid, signal.SIGKILL)
        with pytest.raises(UserError, match="killed by SIGKILL"):
            scheduler.create_engine().generate(requests)
        assert not scheduler.is_open
