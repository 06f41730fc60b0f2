"""Counting the test sentences that also occur in training text."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from fairseq.config.lang_pair import LangPair
from fairseq.data.data_bin import DataBin
from fairseq.data.indexed import read_sentence_blocks
from fairseq.data.overlap import find_members, hash_token_sequences
from fairseq.errors import UserError
from fairseq.evaluation.systems import System
from fairseq.evaluation.test_sets import TestSet
from fairseq.text.pipeline import TextPipeline

logger = logging.getLogger(__name__)


def count_overlap(
    test_sets: Mapping[LangPair, TestSet], systems: Sequence[System], data_path: str | None
) -> dict[LangPair, dict[str, int]]:
    """Return the number of test sources in each data-bin's training text, by direction and data-bin.

    The data-bins are `data_path` and those that the systems' checkpoints name, if they still exist.
    """
    candidates = [(data_path, systems[0])] if data_path else []
    candidates += [(directory, system) for system in systems for directory in system.training_data_bins]
    counts: dict[LangPair, dict[str, int]] = {pair: {} for pair in test_sets}
    visited_paths = set()
    for directory, system in candidates:
        try:
            if (path := Path(directory).resolve()) in visited_paths or not path.is_dir():
                continue
            visited_paths.add(path)
            for pair, is_found in _find_sources(DataBin.open(Path(directory)), test_sets, system.task.pipeline):
                counts[pair][directory] = count = int(is_found.sum())
                if count:
                    logger.warning(
                        f"{test_sets[pair].name}: {count} of {len(is_found)} sources of {pair} ({is_found.mean():.1%}) "
                        f"overlap with the training text in {directory}, the first at line {is_found.argmax() + 1}; "
                        "scores on them are inflated"
                    )
        except (UserError, OSError) as error:
            logger.warning(f"the test text is not compared with the training text in {directory}: {error}")
    return counts


def _find_sources(
    data_bin: DataBin, test_sets: Mapping[LangPair, TestSet], model_pipeline: TextPipeline | None
) -> Iterator[tuple[LangPair, np.ndarray]]:
    """Yield a mask of each direction's sources that occur in any training file of their language."""
    pipeline = data_bin.pipeline or model_pipeline or TextPipeline()
    pairs_by_language = defaultdict(list)
    for pair in test_sets:
        pairs_by_language[pair.source].append(pair)
    for language, pairs in pairs_by_language.items():
        prefixes = [path.with_suffix("") for path in data_bin.path.glob(f"train*.*.{language}.idx")]
        if not prefixes:
            continue
        sources = [line for pair in pairs for line in test_sets[pair].sources]
        encoded = data_bin.load_dictionary(language).encode(pipeline.encode(sources, language))
        blocks = (hash_token_sequences(block) for prefix in prefixes for block in read_sentence_blocks(prefix))
        is_found = find_members(hash_token_sequences(encoded), blocks) & (encoded.lengths > 1)
        end_offsets = np.cumsum([len(test_sets[pair].sources) for pair in pairs])
        yield from zip(pairs, np.split(is_found, end_offsets[:-1]), strict=True)
