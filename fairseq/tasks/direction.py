"""A translation direction of one model, and the choice of directions by flags."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from fairseq.config.data import DirectionConfig
from fairseq.config.lang_pair import LangPair
from fairseq.data.examples import Framing
from fairseq.data.routed_pair import RoutedPair
from fairseq.errors import UserError, format_list
from fairseq.text.dictionary import Dictionary, SpecialIds
from fairseq.text.language_codes import find_model_code
from fairseq.text.pipeline import TextPipeline
from fairseq.text.subwords import WORD_PIECES, join_subwords_by_style


@dataclass(frozen=True)
class Direction:
    """The dictionaries, framing and pipeline that convert between text and token ids for one pair."""

    lang_pair: RoutedPair
    source_dictionary: Dictionary
    target_dictionary: Dictionary
    framing: Framing
    pipeline: TextPipeline | None

    def __hash__(self) -> int:
        return hash(self.lang_pair)  # hashing the dictionaries would be slow

    @property
    def search_specials(self) -> SpecialIds:
        """The target's special symbols, with the token on which a search ends as `eos`."""
        specials, end_id = self.target_dictionary.specials, self.framing.target_end
        return specials if end_id is None else specials._replace(eos=end_id)

    def tokenize(self, lines: Sequence[str], is_target: bool = False) -> list[str]:
        """Return `lines` as space-separated subwords. Without a pipeline, they must be tokenized already."""
        return (self.pipeline or TextPipeline()).encode(lines, self.lang_pair.languages[is_target], is_target)

    def with_prompt(self, prompt: str) -> Self:
        """Return a copy whose sources start with the tokens of `prompt`."""
        if not prompt:
            return self
        token_ids = self.source_dictionary.encode(self.tokenize([prompt])).tokens[:-1]
        return replace(self, framing=replace(self.framing, source_prompt=tuple(token_ids.tolist())))

    def join_subwords(self, subwords: str, remove_bpe: str | None) -> str:
        """Join `subwords` with the pipeline's subword model or, without one, in the style `remove_bpe`."""
        if self.pipeline and self.pipeline.has_subword_model:
            return self.pipeline.join_subwords(subwords)
        if remove_bpe == "wordpiece" and self.target_dictionary.is_bert_vocabulary:
            remove_bpe = WORD_PIECES  # upstream's "wordpiece" style differs from BERT's
        return join_subwords_by_style(subwords, remove_bpe)

    def detokenize(self, subwords: str, language: str, remove_bpe: str | None) -> str:
        words = self.join_subwords(subwords, remove_bpe)
        return self.pipeline.detokenize(words, language) if self.pipeline else words


def select_pairs(config: DirectionConfig, known_pairs: Sequence[LangPair], origin: object) -> tuple[LangPair, ...]:
    """Return the pair of -s and -t, or else --lang-pairs, or else `known_pairs`, which come from `origin`.

    -s or -t alone filters --lang-pairs or `known_pairs`.
    """
    source, target = config.source_lang, config.target_lang
    if source and target:
        return (LangPair(source, target),)
    candidates = config.lang_pairs or known_pairs
    source = source and (find_model_code(source, {pair.source for pair in candidates}) or source)
    target = target and (find_model_code(target, {pair.target for pair in candidates}) or target)
    pairs = tuple(pair for pair in candidates if source in (None, pair.source) and target in (None, pair.target))
    if not pairs:
        hint = f"; {origin} has {format_list(candidates)}" if candidates else ""
        raise UserError(f"name the direction with -s and -t{hint}")
    return pairs
