"""The task: a model's architecture, languages, dictionaries and adapters, from which each `Direction` is derived."""

import difflib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from fairseq.config.lang_pair import SIDES, LangPair
from fairseq.config.model import ArchitectureConfig
from fairseq.config.task import BILINGUAL_TASKS, MULTILINGUAL_TASK, SIMPLE_EPOCH_TASK, TaskConfig
from fairseq.errors import UserError, format_list
from fairseq.models.build import EmbeddingKey, get_embedding_key
from fairseq.tasks.adapter_registry import AdapterRegistry
from fairseq.tasks.direction import Direction
from fairseq.tasks.language_tokens import LanguageTokens
from fairseq.tasks.pretrained import BertSpec, PretrainedSpec
from fairseq.text.dictionary import Dictionary
from fairseq.text.language_codes import find_model_code
from fairseq.text.pipeline import TextPipeline
from fairseq.text.sentences import get_iso_code
from fairseq.text.source_profile import SourceProfile

logger = logging.getLogger(__name__)

_MAX_LISTED_LANGUAGES = 12  # of a pretrained model, in an error message


@dataclass(frozen=True)
class Task:
    config: TaskConfig
    architecture: ArchitectureConfig
    pairs: tuple[LangPair, ...]  # the pairs that the model was built for, which appear in tensor names
    trained_pairs: tuple[LangPair, ...]  # `pairs`, and the pairs of later training runs
    adapters: AdapterRegistry  # without those of BERTs, which are part of the architecture
    pipeline: TextPipeline | None = None
    # With their language tokens. Upstream's checkpoints have none, so `Resources` supplies them from files.
    dictionaries: Mapping[EmbeddingKey, Dictionary] = field(default_factory=dict)
    # Such a model may know languages from before its last training, which its checkpoint does not record.
    is_from_upstream: bool = False
    pretrained: PretrainedSpec | None = None
    berts: Mapping[str, BertSpec] = field(default_factory=dict)  # by side
    # By language, for those whose training recorded a profile.
    source_profiles: Mapping[str, SourceProfile] = field(default_factory=dict)

    @cached_property
    def language_tokens(self) -> LanguageTokens:
        if self.pretrained:
            return LanguageTokens.from_pretrained(self.config, self.pretrained)
        return LanguageTokens.from_config(self.config, self.architecture, self.pairs)

    @property
    def is_round_robin(self) -> bool:
        """Whether each update has a batch of every pair, unless --sampling-method is set."""
        return self.config.task == MULTILINGUAL_TASK

    @property
    def signals_target_language(self) -> bool:
        """Whether, even without adapters, the model knows which language to generate."""
        has_separate_decoders = self.architecture.is_multilingual and not self.architecture.share_decoders
        tokens = self.language_tokens
        has_prompts = bool(self.pretrained and self.pretrained.prompts)
        return has_separate_decoders or has_prompts or tokens.has_decoder_token or tokens.encoder_token == "tgt"

    @property
    def search_defaults(self) -> Mapping[str, Any]:
        return self.pretrained.search_defaults if self.pretrained else {}

    @property
    def is_sentence_level(self) -> bool:
        """Whether the model may drop sentences from a multi-sentence line, in a language without a `SourceProfile`."""
        return self.pretrained.is_sentence_level if self.pretrained else True

    def list_languages(self, side: str) -> list[str]:
        """Return the languages that the model translates from (`side` "encoder") or into ("decoder")."""
        trained_languages = self._list_trained_languages(side)
        if self.pretrained:
            return sorted({*self.pretrained.get_languages(side), *trained_languages})
        has_earlier_languages = self.is_from_upstream and self.config.task == SIMPLE_EPOCH_TASK
        if has_earlier_languages and (side == "encoder" or self.signals_target_language):
            return list(dict.fromkeys([*self.language_tokens.languages, *trained_languages]))
        return trained_languages

    def list_all_languages(self) -> list[str]:
        return sorted({language for side in SIDES for language in self.list_languages(side)})

    def list_usable_pairs(self) -> list[LangPair]:
        """Return the trained pairs, without those of a parent that got no adapters."""
        return [pair for pair in self.trained_pairs if not self.adapters.describe_missing(pair, None)]

    def get_embedding_key(self, side: str, language: str) -> EmbeddingKey:
        if language in self.adapters.added_languages:
            return side, language
        return get_embedding_key(self.architecture, self.pairs, side, language)

    def create_direction(self, pair: LangPair, domain: str | None = None) -> Direction:
        """Return the direction of `pair`, whose dictionaries must be in `self.dictionaries`."""
        route = self.adapters.route(pair, domain)
        tokens, added_languages = self.language_tokens, self.adapters.added_languages
        source = self.dictionaries[self.get_embedding_key("encoder", pair.source)]
        target = self.dictionaries[self.get_embedding_key("decoder", pair.target)]
        token = tokens.format_token(pair.target)
        if tokens.encoder_token == "tgt" and set(pair.languages) & set(added_languages) and token not in source.ids:
            # The source dictionary lacks the target's token, so it is read from another encoder embedding.
            token_owner = pair.target if pair.target in added_languages else self.pairs[0].source
            token_id = self.dictionaries[self.get_embedding_key("encoder", token_owner)].ids[token]
            route = replace(route, external_language_token=(pair.target, token_id))
            source = source.with_symbols([token])
        token_pair = LangPair(*map(self._get_pretrained_code, SIDES, pair.languages))
        framing = tokens.create_framing(token_pair, source, target, added_languages)
        direction = Direction(route, source, target, framing, self.pipeline)
        return direction.with_prompt(self.pretrained.get_prompt(token_pair)) if self.pretrained else direction

    def with_trained_pairs(self, pairs: tuple[LangPair, ...]) -> Self:
        """Return the task of a model that is trained further on `pairs`."""
        for pair in pairs:
            self.require_trainable(pair)
        retained_pairs, added_languages = self.trained_pairs, self.adapters.added_languages
        targets = [pair.target for pair in retained_pairs + pairs]
        if not (self.signals_target_language or (self.adapters.entries and self.adapters.distinguishes(targets))):
            pair_by_source: dict[str, LangPair] = {}
            for pair in pairs:
                if pair.target in added_languages:  # an added language has its own output layer
                    continue
                if (other := pair_by_source.setdefault(pair.source, pair)) != pair:
                    raise UserError(
                        f"{other} and {pair} would give the same output, since one decoder serves both and nothing "
                        "tells it the target language; add --decoder-langtok or --encoder-langtok tgt"
                    )
            # A source's new target replaces its old one, and a bilingual model's new pair replaces its old one.
            retained_pairs = tuple(pair for pair in retained_pairs if pair_by_source.get(pair.source, pair) == pair)
            if self.config.task in BILINGUAL_TASKS and not added_languages:
                retained_pairs = ()
        return replace(self, trained_pairs=tuple(dict.fromkeys(retained_pairs + pairs)))

    def resolve_pair(self, pair: LangPair) -> LangPair:
        """Return `pair` in the codes under which the model was trained, where it has equivalent ones."""
        return LangPair(*map(self._resolve_language, SIDES, pair.languages))

    def require_language(self, side: str, language: str) -> None:
        if self.pretrained and (not self.pretrained.get_languages(side) or language in self.adapters.added_languages):
            return
        known_languages, preposition = self.list_languages(side), "from" if side == "encoder" else "into"
        if self._get_pretrained_code(side, language) in known_languages:
            return
        alternatives = f"only {preposition} {format_list(known_languages)}"
        if self.pretrained and len(known_languages) > _MAX_LISTED_LANGUAGES:
            alternatives = _describe_nearest_codes(language, known_languages)
        raise UserError(f"the model cannot translate {preposition} {language}, {alternatives}")

    def require_known(self, pair: LangPair) -> None:
        """Validate a pair of --lang-pairs, which scripts copy from training even if they do not translate it."""
        if self.pretrained:
            self._require_languages(pair)
        elif not set(pair.languages) <= set(languages := self.list_all_languages()):
            raise UserError(f"--lang-pairs has {pair}, but the model's languages are {format_list(languages)}")

    def require_trainable(self, pair: LangPair) -> None:
        """A pretrained model has fixed languages. Any other can learn a pair whose dictionaries match its own."""
        if self.pretrained:
            self._require_languages(pair)

    def require_translatable(self, pair: LangPair) -> None:
        self._require_languages(pair)
        if self.pretrained or pair in self.trained_pairs:
            return
        architecture = self.architecture
        if architecture.is_multilingual and not (architecture.share_encoders or architecture.share_decoders):
            raise UserError(
                f"{pair} was not trained, and its encoder and decoder are neither shared nor trained together"
            )
        is_signaled = self.signals_target_language or pair.target in self.adapters.added_languages
        if not (is_signaled or self.adapters.distinguishes(self.list_languages("decoder"))):
            raise UserError(
                f"{pair} was not trained, and nothing tells this model which language to generate: "
                "it has neither per-language adapters, --decoder-langtok nor --encoder-langtok tgt"
            )

    def log_if_zero_shot(self, pair: LangPair) -> None:
        """Log that `pair` was not trained. A pretrained model's training pairs are unknown, so it logs nothing."""
        if self.pretrained or pair in self.trained_pairs:
            return
        sides = zip(SIDES, pair.languages, strict=True)
        if any(language not in self._list_trained_languages(side) for side, language in sides):
            logger.warning(
                f"{pair} has a language that the model lists, but its last training did not use on that side"
            )
        logger.info(f"{pair} was not among the training pairs, so this is zero-shot translation")

    def _require_languages(self, pair: LangPair) -> None:
        for side, language in zip(SIDES, pair.languages, strict=True):
            self.require_language(side, language)

    def _list_trained_languages(self, side: str) -> list[str]:
        return sorted({pair.languages[SIDES.index(side)] for pair in self.trained_pairs})

    def _get_pretrained_code(self, side: str, language: str) -> str:
        """Return a pretrained model's code for `language`: files and adapters may use `de` for its deu_Latn."""
        if self.pretrained is None or language in self.adapters.added_languages:
            return language
        return find_model_code(language, self.pretrained.get_languages(side)) or language

    def _resolve_language(self, side: str, language: str) -> str:
        if self.pretrained is None:
            return find_model_code(language, self.list_languages(side)) or language
        # Only adapters need the code that they were trained under. Otherwise `language` still selects the data files.
        if not self.adapters.entries:
            return language
        codes = [pair.languages[SIDES.index(side)] for pair in self.list_usable_pairs()]
        pretrained_code = self._get_pretrained_code(side, language)
        matches = [code for code in codes if self._get_pretrained_code(side, code) == pretrained_code]
        return matches[0] if matches and language not in matches else language


def _describe_nearest_codes(code: str, known_codes: list[str]) -> str:
    """List the same language under other codes, as pes_Arab is for fa, and then codes that are spelled alike."""
    equivalents = [known_code for known_code in known_codes if get_iso_code(known_code) == get_iso_code(code)]
    nearest = list(dict.fromkeys(equivalents + difflib.get_close_matches(code, known_codes, 3, 0.5)))
    hint = f"; the nearest are {format_list(nearest[: max(len(equivalents), 3)])}" if nearest else ""
    return f"but has {len(known_codes)} other codes{hint}"
