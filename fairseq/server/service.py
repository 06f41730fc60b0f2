"""Translating for an account, independently of the protocol: admission, adapters, languages and cancellation."""

import asyncio
import concurrent.futures
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from fairseq.config.inference import SentenceSplittingConfig
from fairseq.config.lang_pair import LangPair
from fairseq.config.markup import MarkupConfig
from fairseq.config.server import ServeConfig
from fairseq.errors import UserError
from fairseq.inference.adapter_store import AdapterLoadError, AdapterStore, NamedAdapter, UnknownAdapterError
from fairseq.inference.engine import Engine
from fairseq.inference.scheduler import ScheduledEngine, Scheduler, SchedulerClosedError
from fairseq.inference.translation_requests import TranslationRequest
from fairseq.inference.translator import Translator
from fairseq.results import TranslationResult
from fairseq.server.accounts import ANONYMOUS, NO_ADAPTER, Account
from fairseq.server.alternatives import RankingTranslator
from fairseq.server.glossaries import GlossaryStore, select_dictionary
from fairseq.server.languages import Detection, LanguageTable, detect_language, get_public_code
from fairseq.text.glossary import Glossary

# The unfinished requests may have as many characters as this many bodies of the maximum size.
_QUEUED_BODY_COUNT = 8
# A request of at most this many characters is exempt from that limit, so that documents cannot exclude it.
_SHORT_REQUEST_CHARACTERS = 2000
_NO_SPLITTING = SentenceSplittingConfig(no_split_sentences=True)


class TranslationJob(NamedTuple):
    """The texts and options of one HTTP request, with the client's language codes."""

    texts: Sequence[str]
    source: str | None  # None to identify the language of each text
    target: str
    adapter: str | None = None  # None for the account's default
    markup: MarkupConfig | None = None
    glossary_ids: Sequence[str] = ()  # empty for the account's default
    splits_sentences: bool = True
    alternative_count: int = 0


class Translation(NamedTuple):
    result: TranslationResult
    source: Detection  # with the public code


class TranslationService:
    """Its coroutines run in the event loop, and each admitted request has a thread, which waits for the scheduler."""

    def __init__(
        self,
        config: ServeConfig,
        engine: Engine,
        scheduler: Scheduler,
        adapters: AdapterStore,
        glossaries: GlossaryStore,
    ) -> None:
        self.scheduler, self.adapters, self._glossaries = scheduler, adapters, glossaries
        self._config, self._domain, self._search = config, config.domain.domain, engine.resolve_search(config.search)
        self._max_texts, self._max_queue_length = config.limits.max_texts, config.limits.max_queue_length
        self._max_queued_characters = _QUEUED_BODY_COUNT * config.limits.max_body_bytes
        self._executor = concurrent.futures.ThreadPoolExecutor(self._max_queue_length, "request")
        self._language_tables = WeakKeyDictionary[NamedAdapter, LanguageTable]()
        self.queue_length = self._queued_characters = 0
        self.text_count = 0
        self.character_counts = Counter[str]()  # by account name

    def warm_up(self) -> None:
        """Translate one sentence, which compiles the kernels and reports flags that do not suit the model."""
        if pairs := self._get_language_table(self.adapters.get_adapter(None)).public_pairs:
            job = TranslationJob(["A man is in the garden."], *pairs[0].languages)
            self._run_job(self.scheduler.create_engine(), ANONYMOUS, job)

    def close(self) -> None:
        self.scheduler.close(drain=False)
        self._executor.shutdown()

    async def translate(self, account: Account, job: TranslationJob, receive: Receive) -> list[Translation]:
        """`receive` reports the client's disconnection, which cancels the work and raises ClientDisconnect."""
        if len(job.texts) > self._max_texts:
            raise HTTPException(413, f"the request has {len(job.texts):,} texts, and the limit is {self._max_texts:,}")
        character_count, engine = sum(map(len, job.texts)), self.scheduler.create_engine()
        watcher = asyncio.create_task(_cancel_on_disconnect(receive, engine))
        try:
            translations = await self._run_in_thread(character_count, self._run_job, engine, account, job)
        finally:
            watcher.cancel()
            engine.cancel()
        self.text_count += len(job.texts)
        self.character_counts[account.name] += character_count
        return translations

    async def list_pairs(self, account: Account, adapter_name: str | None) -> list[LangPair]:
        """Return the directions of the adapter, in public codes."""
        return await self._run_in_thread(
            0, lambda: self._get_language_table(self._get_adapter(account, adapter_name)).public_pairs
        )

    async def detect_language(self, account: Account, text: str) -> Detection:
        """Choose among the source and target languages of the account's default adapter."""
        codes = tuple({code: None for pair in await self.list_pairs(account, None) for code in pair.languages})
        return await self._run_in_thread(len(text), detect_language, text, codes)

    async def list_adapters(self, account: Account) -> list[str]:
        names = await self._run_in_thread(0, self.adapters.list_names)
        return [name for name in names if name != NO_ADAPTER and account.can_use_adapter(name)]

    async def _run_in_thread[Result](self, character_count: int, function: Callable[..., Result], *args: Any) -> Result:
        exceeds_characters = self._queued_characters + character_count > self._max_queued_characters
        is_short = character_count <= _SHORT_REQUEST_CHARACTERS
        if self.queue_length >= self._max_queue_length or (exceeds_characters and self.queue_length and not is_short):
            raise HTTPException(429, "the queue is full; try again later")
        self.queue_length += 1
        self._queued_characters += character_count
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, function, *args)
        finally:
            self.queue_length -= 1
            self._queued_characters -= character_count

    def _get_adapter(self, account: Account, name: str | None) -> NamedAdapter:
        """The error is the same whether the adapter is absent or forbidden."""
        name = name or account.default_adapter
        if name is None or name == NO_ADAPTER:
            return self.adapters.get_adapter(None)
        try:
            if account.can_use_adapter(name):
                return self.adapters.get_adapter(name)
        except UnknownAdapterError:
            pass
        except AdapterLoadError:  # its message has the server's paths
            raise HTTPException(422, f"the adapter {name!r} cannot be loaded; the server's log has the cause") from None
        raise UserError(f"there is no adapter {name[:80]!r}")

    def _get_language_table(self, adapter: NamedAdapter) -> LanguageTable:
        if (table := self._language_tables.get(adapter)) is None:
            table = self._language_tables[adapter] = LanguageTable(adapter.task, self._config.engine.model.languages)
        return table

    def _run_job(self, engine: ScheduledEngine, account: Account, job: TranslationJob) -> list[Translation]:
        adapter = self._get_adapter(account, job.adapter)
        table = self._get_language_table(adapter)
        target = table.resolve_target(job.target)
        sources = _select_sources(adapter, table, job, target)
        nbest = 1 if job.markup else min(job.alternative_count + 1, self._search.beam)
        search = self._search if nbest == 1 else replace(self._search, nbest=nbest)
        domain = None if adapter.name else self._domain
        # A text that is already in the target language has no direction, and is returned unchanged.
        templates = {target: TranslationRequest("", None, search)}
        for language in {source.language for source in sources} - {target}:
            pair = LangPair(language, target)
            glossary = self._select_glossary(account, job.glossary_ids, pair)
            direction = adapter.get_direction(pair, domain)
            templates[language] = TranslationRequest("", direction, search, job.markup, glossary)
        requests = [
            templates[source.language]._replace(text="" if source.language == target else text)
            for text, source in zip(job.texts, sources, strict=True)
        ]
        splitting = self._config.sentence_splitting if job.splits_sentences else _NO_SPLITTING
        translator_type = Translator if nbest == 1 else RankingTranslator
        try:
            results = translator_type(engine, self._config.output, "the request", splitting).translate(requests)
        except concurrent.futures.CancelledError:
            raise ClientDisconnect from None
        except SchedulerClosedError:
            raise HTTPException(503, "the model is not running") from None
        return [
            Translation(
                TranslationResult(text) if language == target else result,
                Detection(get_public_code(language), confidence),
            )
            for text, result, (language, confidence) in zip(job.texts, results, sources, strict=True)
        ]

    def _select_glossary(self, account: Account, glossary_ids: Sequence[str], pair: LangPair) -> Glossary | None:
        """A default glossary applies only to its own pairs. A requested one must have `pair`."""
        if glossary_ids:
            return select_dictionary([self._glossaries.get_glossary(account, item) for item in glossary_ids], pair)
        if account.default_glossary is None:
            return None
        return self._glossaries.get_glossary(account, account.default_glossary).find_dictionary(pair)


def _select_sources(adapter: NamedAdapter, table: LanguageTable, job: TranslationJob, target: str) -> list[Detection]:
    """Return the source language of each text, in the model's code."""
    if job.source:
        return [Detection(table.resolve_source(job.source), 100.0)] * len(job.texts)
    candidates = table.sources
    if adapter.name:
        pairs = (pair for pair in adapter.list_pairs() if get_public_code(pair.target) == get_public_code(target))
        candidates = tuple(pair.source for pair in pairs if pair.source in table.sources) or candidates
    return [detect_language(text, candidates) for text in job.texts]


async def _cancel_on_disconnect(receive: Receive, engine: ScheduledEngine) -> None:
    await receive()  # the body has been read, so the next message is the disconnection
    engine.cancel()
