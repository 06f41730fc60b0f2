"""Statistics of the training corpus's source text, which inference uses to segment its input."""

from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np

from fairseq.config.lang_pair import LangPair
from fairseq.data.corpus import Corpus
from fairseq.tasks.direction import Direction
from fairseq.tasks.task import Task
from fairseq.text.characters import has_words
from fairseq.text.sentences import split_line
from fairseq.text.source_profile import ASSUMED_LENGTH, SourceProfile
from fairseq.text.source_spans import decode_byte_fallback

_LENGTH_SAMPLE_SIZE, _TEXT_SAMPLE_SIZE = 100_000, 500  # lines for each language
_MIN_PARAGRAPH_FRACTION = 0.25  # of lines with several sentences. Corpora of sentences have up to about 0.15.
_MIN_SYMBOL_LINE_COUNT = 3  # in the text sample, for a byte-encoded character that is not a letter


def measure_source_profiles(
    task: Task, corpus: Corpus, get_direction: Callable[[LangPair], Direction], has_parent: bool
) -> dict[str, SourceProfile]:
    """Return `task.source_profiles` updated from `corpus`, with the lengths and characters of earlier runs."""
    profiles, pairs_by_language = dict(task.source_profiles), defaultdict(list)
    for pair in dict.fromkeys(bitext.lang_pair for bitext in corpus.bitexts if not bitext.synthesis_method):
        pairs_by_language[pair.source].append(pair)
    for language, pairs in pairs_by_language.items():
        indices = np.concatenate([corpus.indices[pair] for pair in pairs])
        length = np.percentile(
            corpus.source_lengths[_sample_indices(indices, _LENGTH_SAMPLE_SIZE)], 99, method="higher"
        )
        direction = get_direction(pairs[0].pair)
        dictionary = direction.source_dictionary
        groups = corpus.get_examples(_sample_indices(indices, _TEXT_SAMPLE_SIZE))
        lines = [
            dictionary.decode(ids) for group in groups if not group.synthesis_method for ids in group.source.to_arrays()
        ]
        texts = (" ".join(direction.join_subwords(subwords, dictionary.subword_style).split()) for subwords in lines)
        paragraph_count = sum(sum(map(has_words, split_line(text, language))) > 1 for text in texts)
        line_counts = Counter(character for subwords in lines for character in set(decode_byte_fallback(subwords)))
        characters = {
            character
            for character, count in line_counts.items()
            if character.isalpha() or count >= _MIN_SYMBOL_LINE_COUNT
        }
        previous = task.source_profiles.get(language) or SourceProfile(ASSUMED_LENGTH if has_parent else 0, False, "")
        profiles[language] = SourceProfile(
            max(int(length), previous.length),
            paragraph_count > _MIN_PARAGRAPH_FRACTION * len(lines),
            "".join(sorted(characters.union(previous.byte_characters))),
        )
    return profiles


def _sample_indices(indices: np.ndarray, size: int) -> np.ndarray:
    return np.random.default_rng(0).choice(indices, min(size, len(indices)), replace=False)
