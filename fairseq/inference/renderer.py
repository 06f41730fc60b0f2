"""Converting hypotheses to text."""

import logging
from pathlib import Path

import numpy as np

from fairseq.config.inference import OutputConfig
from fairseq.errors import UserError, format_list
from fairseq.generation.search_types import Hypothesis
from fairseq.inference.encoded_sentence import EncodedSentence
from fairseq.results import SentenceResult, TextHypothesis
from fairseq.tasks.direction import Direction
from fairseq.text.subwords import detect_subword_style
from fairseq.utils.text_files import read_lines

logger = logging.getLogger(__name__)

_MAX_LISTED_SENTENCES = 10


class Renderer:
    """Renders one direction's hypotheses, and records truncations and unjoined subwords for `log_warnings`."""

    def __init__(self, direction: Direction, config: OutputConfig) -> None:
        self.direction, self.config = direction, config
        self._replacements = _read_replacements(Path(config.replace_unk)) if config.replace_unk else {}
        self._truncated_indices: list[int] = []
        self.leftover_style: str | None = None  # of subword markers that were found in the output
        specials = direction.target_dictionary.specials
        self._hidden_tokens = {specials.bos, specials.eos, direction.search_specials.eos}
        if not config.keep_inference_langtok and direction.framing.target_first is not None:
            self._hidden_tokens.add(direction.framing.target_first)

    def render_best(self, sentence: EncodedSentence, unknown_text: str | None = None) -> str:
        """Return the text of the best hypothesis. `unknown_text` replaces <unk>."""
        if sentence.hypotheses[0].is_truncated and sentence.index not in self._truncated_indices[-1:]:
            self._truncated_indices.append(sentence.index)
        text = self.detokenize(self.render_subwords(sentence.hypotheses[0], sentence.source_subwords, unknown_text))
        self.leftover_style = self.leftover_style or detect_subword_style(text)
        return text

    def remove_bpe(self, subwords: str) -> str:
        """Join `subwords` into words if --remove-bpe is set."""
        style = self.config.remove_bpe
        return subwords if style in (None, "none") else self.direction.join_subwords(subwords, style)

    def detokenize(self, subwords: str) -> str:
        return self.direction.detokenize(subwords, self.direction.lang_pair.target, self.config.remove_bpe)

    def render_subwords(self, hypothesis: Hypothesis, source_subwords: str, unknown_text: str | None = None) -> str:
        """Return the space-separated target subwords. `source_subwords` is read only to replace <unk>."""
        dictionary = self.direction.target_dictionary
        symbols, unk, tokens = dictionary.symbols, dictionary.specials.unk, hypothesis.tokens.tolist()
        hidden_tokens = self._hidden_tokens
        if unk not in tokens:
            return " ".join(filter(None, [symbols[token] for token in tokens if token not in hidden_tokens]))
        copies_source = bool(unknown_text) or self.config.replace_unk is not None
        subwords = []
        for index, token in enumerate(tokens):
            if token == unk and copies_source and hypothesis.attention is not None:
                subwords.append(self._get_aligned_word(hypothesis.attention[index], source_subwords))
            elif token == unk and unknown_text:
                subwords.append(unknown_text)
            elif token not in hidden_tokens:
                subwords.append(symbols[token])
        return " ".join(filter(None, subwords))

    def _get_aligned_word(self, weights: np.ndarray, source_subwords: str) -> str:
        """Return the source token with the largest of the attention `weights`, or its --replace-unk entry."""
        words = source_subwords.split()
        offset = self.direction.framing.source_offset
        word = words[weights[offset : offset + len(words)].argmax()] if words else ""
        return self._replacements.get(word, word)

    def log_warnings(self, unit: str, first: int) -> None:
        """Messages identify a sentence by `unit` and its index plus `first`, as in "line 1" or "id 0"."""
        if self._truncated_indices:
            numbers = format_list(index + first for index in self._truncated_indices[:_MAX_LISTED_SENTENCES])
            if len(self._truncated_indices) > _MAX_LISTED_SENTENCES:
                numbers += ", ..."
            logger.warning(
                f"{len(self._truncated_indices)} translations were truncated at the maximum length ({unit} {numbers}); "
                "--max-len-a and --max-len-b set it"
            )
        if self.leftover_style:
            logger.warning(
                f"the output contains {self.leftover_style} subwords, so any score counts subwords and not words; "
                f"--remove-bpe {self.leftover_style} joins them"
            )

    def create_result(self, sentence: EncodedSentence) -> SentenceResult:
        hypotheses = tuple(
            TextHypothesis(
                self.detokenize(self.render_subwords(hypothesis, sentence.source_subwords)),
                float(hypothesis.score),
                tuple(hypothesis.token_scores.tolist()),
            )
            for hypothesis in sentence.hypotheses
        )
        return SentenceResult(sentence.index, sentence.source_text, sentence.reference, hypotheses)


def _read_replacements(path: Path) -> dict[str, str]:
    entries = [line.split() for line in read_lines(path)]
    for line_number, words in enumerate(entries, 1):
        if len(words) == 1:
            raise UserError(f"{path}, line {line_number}: expected a source word and its replacement")
    return {words[0]: words[1] for words in entries if words}
