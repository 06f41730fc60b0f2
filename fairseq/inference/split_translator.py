"""Translating a split of a data-bin, one window of sentences at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from fairseq.config.inference import SearchConfig, SubsetConfig
from fairseq.data.corpus import check_length_limit
from fairseq.generation.search_types import Hypothesis
from fairseq.inference.encoded_sentence import EncodedSentence
from fairseq.inference.engine import Engine, GenerationRequest, ProgressCallback
from fairseq.inference.input_windows import WINDOW_SIZE
from fairseq.inference.renderer import Renderer
from fairseq.tasks.splits import OriginalText, SplitFile


class SplitTranslator:
    """Translates one shard of one direction's split."""

    def __init__(self, engine: Engine, files: Sequence[SplitFile], config: SubsetConfig, renderer: Renderer) -> None:
        self._engine, self._files, self._config = engine, files, config
        self._renderer, self._direction = renderer, renderer.direction
        self._line_indices = [self._select_lines(file) for file in files]
        self.has_rebuilt_references = False

    def __len__(self) -> int:
        return sum(map(len, self._line_indices))

    def translate_windows(self, search: SearchConfig, on_progress: ProgressCallback) -> Iterator[list[EncodedSentence]]:
        """Yield the sentences in order, with their hypotheses. Their indices continue from one file to the next."""
        index_offset = 0
        for file, line_indices in zip(self._files, self._line_indices, strict=True):
            originals = OriginalText(file, file.source)
            references = None if file.target is None else OriginalText(file, file.target)
            self.has_rebuilt_references |= references is not None and references.is_rebuilt
            for start in range(0, len(line_indices), WINDOW_SIZE):
                window = line_indices[start : start + WINDOW_SIZE]
                sources = self._direction.framing.frame_source(file.source.take(window)).to_arrays()
                sentences = [
                    self._create_sentence(line_index, index_offset, source, originals, references)
                    for line_index, source in zip(window.tolist(), sources, strict=True)
                ]
                if self._config.score_reference:
                    results = self._score_references(file, window, sources)
                else:
                    results = self._engine.generate(self._create_requests(file, window, sentences, search), on_progress)
                for sentence, hypotheses in zip(sentences, results, strict=True):
                    sentence.hypotheses = hypotheses
                yield sentences
            index_offset += len(file.source)

    def _select_lines(self, file: SplitFile) -> np.ndarray:
        """Return the indices of this shard's lines in `file`, of those that are within the length limits."""
        engine, config, framing = self._engine, self._config, self._direction.framing
        skips_long_lines = engine.batching.skip_invalid_size_inputs_valid_test
        lengths = file.source.lengths + framing.added_source_length
        is_within_limit = check_length_limit(lengths, engine.max_source_length, skips_long_lines, file.source.path)
        if config.score_reference or config.prefix_size:
            target = file.to_bitext().target  # raises an error if there are no references
            if config.score_reference:
                lengths = target.lengths + framing.added_target_length
                is_within_limit &= check_length_limit(lengths, engine.max_target_length, skips_long_lines, target.path)
        return np.flatnonzero(is_within_limit)[config.shard_id :: config.num_shards]

    def _create_sentence(
        self,
        line_index: int,
        index_offset: int,
        source: np.ndarray,
        originals: OriginalText,
        references: OriginalText | None,
    ) -> EncodedSentence:
        direction, remove_bpe = self._direction, self._renderer.config.remove_bpe
        subwords = originals.get_subwords(line_index)
        if direction.pipeline:
            text = originals.get_text(line_index, remove_bpe)
        else:  # show the model's input, as upstream does
            text = self._renderer.remove_bpe(direction.source_dictionary.decode(source))
        reference = references.get_text(line_index, remove_bpe) if references else None
        return EncodedSentence(direction, index_offset + line_index, source, subwords, text, reference)

    def _score_references(
        self, file: SplitFile, line_indices: np.ndarray, sources: Sequence[np.ndarray]
    ) -> list[list[Hypothesis]]:
        targets = self._direction.framing.frame_target(file.to_bitext().target.take(line_indices)).to_arrays()
        return [[hypothesis] for hypothesis in self._engine.score(self._direction, sources, targets)]

    def _create_requests(
        self, file: SplitFile, line_indices: np.ndarray, sentences: Sequence[EncodedSentence], search: SearchConfig
    ) -> list[GenerationRequest]:
        prefixes: Sequence[np.ndarray | None] = [None] * len(sentences)
        if prefix_size := self._config.prefix_size:
            if self._direction.framing.target_first is not None:
                prefix_size -= 1  # as in upstream, --prefix-size includes the language token
            prefixes = [target[:prefix_size] for target in file.to_bitext().target.take(line_indices).to_arrays()]
        needs_attention = self._renderer.config.needs_attention
        return [
            GenerationRequest(self._direction, sentence.source, search, sentence.index, prefix, needs_attention)
            for sentence, prefix in zip(sentences, prefixes, strict=True)
        ]
