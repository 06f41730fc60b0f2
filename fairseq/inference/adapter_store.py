"""Many clients' adapters on one loaded parent, selected by name and loaded on demand.

The model is never modified. A `Direction` references its adapter's weights, so a request keeps the version that it
started with, and the weights are freed when neither the cache nor a request references them.
"""

import logging
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from fairseq.checkpoints.adapter_reader import AdapterReader
from fairseq.config.adapter_store import AdapterStoreConfig
from fairseq.config.data import DirectionConfig
from fairseq.config.lang_pair import LangPair
from fairseq.errors import UserError, get_user_message
from fairseq.inference.adapter_directory import AdapterVersion, find_adapter_version, list_adapter_names, open_snapshot
from fairseq.inference.adapter_transfer import AdapterReference
from fairseq.inference.engine import Engine
from fairseq.tasks.direction import Direction

logger = logging.getLogger(__name__)

# In seconds. A file that changed or disappeared this recently may be in the middle of a copy.
SETTLE_TIME = 1.0
_LOAD_TIMEOUT = 3.0  # for which a request waits for such a file
_RETRY_INTERVAL = 0.05
_RETRY_DELAY = 4.0  # before a version is read again after an error that its content did not cause
_SWEEP_INTERVAL = 5.0
_MAX_FAILURES = 4096
_LOAD_LOCK_COUNT = 64


class UnknownAdapterError(UserError):
    """The directory has no adapter of the requested name."""


class AdapterLoadError(UserError):
    """An adapter cannot be loaded, and no earlier version is cached. The message names its path."""


class StoreStatistics(NamedTuple):
    cached_count: int
    cached_bytes: int
    load_count: int
    failure_count: int
    eviction_count: int


class NamedAdapter:
    """One version of an adapter on its parent or, if `name` is None, the parent alone."""

    def __init__(self, name: str | None, engine: Engine) -> None:
        """`engine` only resolves directions."""
        self.name, self.task, self._engine = name, engine.task, engine
        member = engine.members[0]
        all_weights = filter(None, [*member.packed_adapters.values(), member.extension])
        self.byte_count: int = sum(weights.byte_count for weights in all_weights)

    def get_direction(self, pair: LangPair, domain: str | None = None) -> Direction:
        """Return what `--adapters FILE -s SOURCE -t TARGET --domain DOMAIN` selects."""
        return self._engine.get_direction(pair, domain)

    def select_direction(self, languages: DirectionConfig, domain: str | None) -> Direction:
        return self._engine.select_direction(languages, domain)

    def list_pairs(self) -> list[LangPair]:
        """Return the trained pairs that have their adapters. `get_direction` also accepts zero-shot pairs."""
        registry = self.task.adapters
        domains = registry.file_domains or (None,)
        return [
            pair
            for pair in self.task.trained_pairs
            if not all(registry.describe_missing(pair, domain) for domain in domains)
        ]


@dataclass
class _CacheEntry:
    adapter: NamedAdapter
    version: AdapterVersion
    last_seen: float  # when its name was last found in the directory


class _Failure(NamedTuple):
    version: AdapterVersion
    message: str
    expiry: float


class AdapterStore:
    """Thread-safe. The cache evicts the least recently used adapters, but never the most recent one."""

    def __init__(self, engine: Engine, config: AdapterStoreConfig) -> None:
        self._engine, self._config, self._parent = engine, config, NamedAdapter(None, engine)
        self._directory = config.adapter_dir and config.adapter_dir.absolute()
        if self._directory:
            if not self._directory.is_dir():
                raise UserError(f"--adapter-dir {config.adapter_dir} is not a directory")
            if len(engine.members) > 1 or engine.task.architecture.is_single_pair:
                raise UserError("--adapter-dir needs one Transformer, not an ensemble, a BERT or a mask-predict model")
            self._reader = AdapterReader(engine.members[0], AdapterReference if engine.replicas else None)
        self._lock = threading.Lock()  # guards the following state, and is not held during I/O
        self._cache: OrderedDict[str, _CacheEntry] = OrderedDict()
        self._failures: dict[str, _Failure] = {}
        self._cached_bytes = self._load_count = self._failure_count = self._eviction_count = 0
        self._next_sweep = 0.0
        # Concurrent requests for one name share a load.
        self._load_locks = [threading.Lock() for _ in range(_LOAD_LOCK_COUNT)]

    def list_names(self) -> list[str]:
        return list_adapter_names(self._directory) if self._directory else []

    def get_statistics(self) -> StoreStatistics:
        with self._lock:
            counts = self._load_count, self._failure_count, self._eviction_count
            return StoreStatistics(len(self._cache), self._cached_bytes, *counts)

    def get_adapter(self, name: str | None) -> NamedAdapter:
        """Return the current version or, if that cannot be loaded, the cached one. This may block to read the file."""
        self._drop_removed_adapters()
        if name is None:
            return self._parent
        deadline = time.monotonic() + _LOAD_TIMEOUT
        while (adapter := self._try_get_adapter(name, can_retry=time.monotonic() < deadline)) is None:
            time.sleep(_RETRY_INTERVAL)
        return adapter

    def clear_cache(self) -> None:
        """Call this after the model's device or precision has changed."""
        with self._lock:
            self._cache.clear()
            self._failures.clear()
            self._cached_bytes = 0

    def _try_get_adapter(self, name: str, can_retry: bool) -> NamedAdapter | None:
        """Return None if the file may still be incomplete."""
        version, entry = self._look_up(name)
        if version and not (entry and entry.version == version):
            with self._load_locks[hash(name) % _LOAD_LOCK_COUNT]:
                version, entry = self._look_up(name)
                if version and not (entry and entry.version == version):
                    return self._update_adapter(name, version, entry.adapter if entry else None, can_retry)
        if entry is None:
            raise UnknownAdapterError(f"there is no adapter named {name[:100]!r}")
        return entry.adapter

    def _look_up(self, name: str) -> tuple[AdapterVersion | None, _CacheEntry | None]:
        """Return the version on disk, and the cached one. That outlasts a brief absence, as between `rm` and `cp`."""
        version, now = find_adapter_version(self._directory, name) if self._directory else None, time.monotonic()
        with self._lock:
            if entry := self._cache.get(name):
                self._cache.move_to_end(name)
                if version:
                    entry.last_seen = now
                elif now - entry.last_seen > SETTLE_TIME:
                    self._remove_entry(name)
            return version, self._cache.get(name)

    def _update_adapter(
        self, name: str, version: AdapterVersion, previous: NamedAdapter | None, can_retry: bool
    ) -> NamedAdapter | None:
        is_recent = version.get_age() < SETTLE_TIME
        if is_recent and version.is_directory and (previous or can_retry):
            return previous  # its config and its weights could be of different versions
        failure = self._failures.get(name)
        if failure is None or failure.version != version or failure.expiry < time.monotonic():
            try:
                return self._load_adapter(name, version)
            except Exception as error:  # a malformed file can raise almost any type
                if can_retry and self._look_up(name)[0] != version:  # it was replaced while it was read
                    return previous
                failure = self._record_failure(name, version, error, has_previous=previous is not None)
        if previous or (is_recent and can_retry):
            return previous
        raise AdapterLoadError(failure.message)

    def _load_adapter(self, name: str, version: AdapterVersion) -> NamedAdapter:
        with open_snapshot(version) as path:
            member = self._reader.read(path)
        adapter = NamedAdapter(name, Engine([member], self._engine.batching, seed=0))
        max_count, max_bytes = self._config.adapter_cache_count, self._config.adapter_cache_mb * 1_000_000
        with self._lock:
            self._remove_entry(name)
            self._failures.pop(name, None)
            self._cache[name] = _CacheEntry(adapter, version, time.monotonic())
            self._cached_bytes += adapter.byte_count
            self._load_count += 1
            while len(self._cache) > max_count or (self._cached_bytes > max_bytes and len(self._cache) > 1):
                self._remove_entry(next(iter(self._cache)))
                self._eviction_count += 1
        return adapter

    def _record_failure(self, name: str, version: AdapterVersion, error: Exception, has_previous: bool) -> _Failure:
        cause = get_user_message(error) or f"{version.path} is damaged ({type(error).__name__}: {error!s:.200})"
        expiry = float("inf") if isinstance(error, UserError) else time.monotonic() + _RETRY_DELAY
        failure = _Failure(version, f"cannot load the adapter {name}: {cause}", expiry)
        with self._lock:
            last_failure = self._failures.pop(name, None)
            self._failures[name] = failure
            self._failure_count += 1
            if len(self._failures) > _MAX_FAILURES:
                del self._failures[next(iter(self._failures))]
        if last_failure is None or last_failure.message != failure.message:
            logger.warning(failure.message + ("; its previous version is still in use" if has_previous else ""))
        return failure

    def _remove_entry(self, name: str) -> None:
        if entry := self._cache.pop(name, None):
            self._cached_bytes -= entry.adapter.byte_count

    def _drop_removed_adapters(self) -> None:
        """Periodically free the adapters whose files are gone, which no request may name again."""
        if self._directory is None or (now := time.monotonic()) < self._next_sweep:
            return
        with self._lock:
            self._next_sweep = now + _SWEEP_INTERVAL
            names = [name for name, entry in self._cache.items() if now - entry.last_seen > _SWEEP_INTERVAL]
        removed_names = [name for name in names if not find_adapter_version(self._directory, name)]
        with self._lock:
            for name in removed_names:
                self._remove_entry(name)
