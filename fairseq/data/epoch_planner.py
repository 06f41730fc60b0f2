"""Planning an epoch: which sentences each update gets. A plan is a function of the data, the seed and the epoch."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fairseq.config.data import BatchConfig
from fairseq.config.training import EpochConfig
from fairseq.data.batching import compute_batch_bounds, sort_by_length
from fairseq.data.corpus import Corpus


class UpdatePlan(NamedTuple):
    """In each step, the same slice of every array in `orders` is one batch. A shorter array wraps around."""

    orders: tuple[np.ndarray, ...]  # permutations of sentence indices
    bounds: np.ndarray  # [steps, 2]

    def get_batches(self) -> list[np.ndarray]:
        return [order[np.arange(start, stop) % len(order)] for start, stop in self.bounds for order in self.orders]


@dataclass(frozen=True)
class EpochPlanner:
    corpus: Corpus
    batch_config: BatchConfig
    config: EpochConfig
    is_round_robin: bool  # every step has a batch of each pair, and small pairs repeat
    mixes_pairs: bool  # without round-robin: whether a batch may contain several pairs
    seed: int

    def plan_epoch(self, epoch: int, steps_per_update: int) -> list[UpdatePlan]:
        """Return the updates of `epoch`, each with at most `steps_per_update` steps."""
        rng = np.random.RandomState(self.seed + epoch)  # upstream's generator and seeds, for upstream's order
        is_sampled = self.config.sampling_method in ("uniform", "temperature")
        updates = []
        streams = self._create_streams(self._sample_indices(rng), rng) if is_sampled else self._unsampled_streams
        for orders, bounds in streams:
            shuffled_bounds = bounds[rng.permutation(len(bounds))]
            updates += [
                UpdatePlan(orders, shuffled_bounds[start : start + steps_per_update])
                for start in range(0, len(bounds), steps_per_update)
            ]
        return updates if len(streams) == 1 else [updates[index] for index in rng.permutation(len(updates))]

    @cached_property
    def fingerprint(self) -> int:
        """A hash of everything that a plan depends on, except `epoch` and `steps_per_update`."""
        batch_limits = (
            self.batch_config.max_tokens,
            self.batch_config.batch_size,
            self.batch_config.required_batch_size_multiple,
        )
        config = self.config
        # Checkpoints store the result, so the order and the types of these values are part of their format.
        sampling = config.train_subset, config.upsample_primary, config.sampling_method
        sampling_sizes = config.sampling_temperature, config.virtual_data_size
        settings = batch_limits, sampling + sampling_sizes, self.is_round_robin, self.mixes_pairs, self.seed
        return zlib.crc32(repr(settings).encode(), self.corpus.compute_fingerprint())

    @cached_property
    def _unsampled_streams(self) -> list[UpdatePlan]:
        return self._create_streams(list(self.corpus.indices.values()), np.random.RandomState(self.seed))

    def _create_streams(self, indices_by_pair: Sequence[np.ndarray], rng: np.random.RandomState) -> list[UpdatePlan]:
        """Return all steps of an epoch, grouped into streams. Only steps of the same stream may share an update."""
        corpus, batch_config = self.corpus, self.batch_config
        groups = [np.concatenate(indices_by_pair)] if self.mixes_pairs and not self.is_round_robin else indices_by_pair
        orders = [
            sort_by_length(rng.permutation(group), corpus.source_lengths, corpus.target_lengths) for group in groups
        ]
        orders_by_stream = [orders] if self.is_round_robin else [[order] for order in orders]
        streams = []
        for stream_orders in orders_by_stream:
            sizes = np.zeros(max(map(len, stream_orders)), np.int32)
            for order in stream_orders:
                np.maximum(sizes, np.resize(corpus.get_sizes(order), len(sizes)), out=sizes)
            bounds = compute_batch_bounds(
                sizes, batch_config.max_tokens, batch_config.batch_size, batch_config.required_batch_size_multiple
            )
            streams.append(UpdatePlan(tuple(stream_orders), bounds))
        return streams

    def _sample_indices(self, rng: np.random.RandomState) -> list[np.ndarray]:
        """Return each pair's sentence indices for one epoch. No index repeats until all have been used."""
        pools = list(self.corpus.indices.values())
        sizes = np.array([len(pool) for pool in pools])
        exponent = 1 / self.config.sampling_temperature if self.config.sampling_method == "temperature" else 0
        weights = (sizes / sizes.max()) ** exponent  # 1 for the largest pair
        total = self.config.virtual_data_size or min(sizes.max() * weights.sum(), 1.5 * sizes.sum())
        counts = np.maximum(np.rint(total * weights / weights.sum()), 1).astype(np.int64)
        return [np.resize(rng.permutation(pool), count) for pool, count in zip(pools, counts, strict=True)]
