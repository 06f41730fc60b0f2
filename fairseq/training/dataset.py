"""A run's training data: each epoch's shard and plan, and the run's position in that plan."""

import logging
from dataclasses import replace

from fairseq.checkpoints.run_state import RunState
from fairseq.config.data import BatchConfig
from fairseq.config.lang_pair import LangPair
from fairseq.config.training import EpochConfig
from fairseq.data.corpus import Bitext, Corpus, LengthLimits
from fairseq.data.epoch_planner import EpochPlanner
from fairseq.data.indexed import IndexedSentences
from fairseq.errors import format_list
from fairseq.tasks.splits import load_training_bitexts
from fairseq.training.setup import TrainingSetup
from fairseq.training.synthetic_data import Synthesizer

logger = logging.getLogger(__name__)


def create_epoch_planner(
    config: EpochConfig,
    batch_config: BatchConfig,
    seed: int,
    setup: TrainingSetup,
    synthesizer: Synthesizer,
    epoch: int,
) -> EpochPlanner:
    """Load the shard of `epoch`."""
    task, data_bins, split_names = setup.loaded.task, setup.loaded.resources.data_bins, config.split_names
    architecture, max_tokens = task.architecture, batch_config.get_token_limit()
    max_positions = architecture.max_source_positions, architecture.max_target_positions
    source_limit, target_limit = (min(positions, max_tokens or positions) for positions in max_positions)

    def load_bitexts(pair: LangPair) -> list[Bitext]:
        return load_training_bitexts(data_bins, split_names, setup.get_direction(pair), epoch, config.upsample_primary)

    def load_monolingual(language: str) -> list[IndexedSentences]:
        pair = LangPair(language, language)
        has_text = any(data_bin.find_prefix(split, pair, language) for data_bin in data_bins for split in split_names)
        return [bitext.target for bitext in load_bitexts(pair)] if has_text else []

    parallel_bitexts = [bitext for pair in setup.pairs for bitext in load_bitexts(pair)]
    bitexts = synthesizer.add_bitexts(parallel_bitexts, load_monolingual)
    corpus = Corpus(bitexts, LengthLimits(source_limit, target_limit, skip=True))
    sentence_counts = format_list(f"{pair} {len(indices):,}" for pair, indices in corpus.indices.items())
    logger.info(f"training sentences: {sentence_counts}")
    is_round_robin = task.is_round_robin and config.sampling_method in (None, "RoundRobin")
    mixes_pairs = not (architecture.is_multilingual or task.adapters.entries)
    return EpochPlanner(corpus, replace(batch_config, max_tokens=max_tokens), config, is_round_robin, mixes_pairs, seed)


def align_position_with_plan(state: RunState, plan_key: str, update_count: int) -> None:
    """Record the epoch's plan in `state`. If `plan_key` has changed, keep the completed fraction of the epoch."""
    if state.position and state.plan_key not in ("", plan_key):
        fraction = state.position / state.epoch_length
        state.position = int(fraction * update_count)
        logger.warning(
            f"the data, batch size, seed or number of workers has changed, so epoch {state.epoch} is batched again; "
            f"it resumes at {fraction:.0%}, after {state.position} of its {update_count} updates"
        )
    state.position = min(state.position, update_count - 1)
    state.epoch_length, state.plan_key = update_count, plan_key
