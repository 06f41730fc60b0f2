"""A task's language tokens, as data: which symbols they add to a dictionary, and where they go in a sentence."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from fairseq.config.lang_pair import LangPair
from fairseq.config.model import ArchitectureConfig
from fairseq.config.task import MBART_TASK, MULTILINGUAL_TASK, PLAIN_TASKS, TaskConfig
from fairseq.data.examples import Framing
from fairseq.errors import UserError, format_list
from fairseq.tasks.pretrained import PretrainedSpec
from fairseq.text.dictionary import MASK_SYMBOL, Dictionary

# With --add-data-source-prefix-tags: the symbol that starts each source sentence of a training split.
DATA_SOURCE_TAGS = {"train_mining": "<MINED_DATA>", "train_mmt_bt": "<MMT_BT_DATA>", "train_smt_bt": "<SMT_BT_DATA>"}


@dataclass(frozen=True)
class LanguageTokens:
    template: str = "__{}__"
    languages: tuple[str, ...] = ()  # in the order of their tokens' ids
    added_symbols: tuple[str, ...] = ()  # appended to the symbols of a dictionary file
    encoder_token: str | None = None  # the language whose token is added to the source: "src", "tgt" or None
    has_decoder_token: bool = False
    # "prefix": before the sentence. "replace": instead of the source's </s> and of the decoder's first input.
    # "suffix": after </s>, with the target's token also as the decoder's first input.
    position: Literal["prefix", "replace", "suffix"] = "prefix"
    source_starts_with_bos: bool = False
    target_starts_with_bos: bool = False
    decoder_start: int | None = None  # by default, </s>

    @classmethod
    def from_config(cls, config: TaskConfig, architecture: ArchitectureConfig, pairs: Sequence[LangPair]) -> Self:
        """The languages are those of --langs, or else those of `pairs`."""
        if config.task in PLAIN_TASKS:
            return cls(added_symbols=(MASK_SYMBOL,) if architecture.decodes_in_parallel else ())
        is_mbart_style = config.task == MBART_TASK or config.lang_tok_style == "mbart"
        template = "[{}]" if is_mbart_style else "__{}__"
        languages = config.langs or tuple(sorted({language for pair in pairs for language in pair.languages}))
        symbols = [template.format(language) for language in languages]
        if is_mbart_style:
            symbols.append(MASK_SYMBOL)
        if config.add_data_source_prefix_tags:
            symbols += DATA_SOURCE_TAGS.values()
        if config.task == MBART_TASK:
            return cls(template, languages, tuple(symbols), "src", has_decoder_token=True, position="suffix")
        if config.task == MULTILINGUAL_TASK and not (config.encoder_langtok or config.decoder_langtok):
            symbols = []
        replaces_specials = config.task == MULTILINGUAL_TASK or config.lang_tok_replacing_bos_eos
        position: Literal["prefix", "replace"] = "replace" if replaces_specials else "prefix"
        return cls(template, languages, tuple(symbols), config.encoder_langtok, config.decoder_langtok, position)

    @classmethod
    def from_pretrained(cls, config: TaskConfig, spec: PretrainedSpec) -> Self:
        languages = tuple(spec.target_languages) if config.encoder_langtok else ()
        return cls(
            spec.token_template,
            languages,
            tuple(map(spec.token_template.format, languages)),
            config.encoder_langtok,
            config.decoder_langtok,
            source_starts_with_bos=spec.source_starts_with_bos,
            target_starts_with_bos=spec.target_starts_with_bos,
            decoder_start=spec.decoder_start,
        )

    def format_token(self, language: str) -> str:
        return self.template.format(language)

    def create_framing(
        self, pair: LangPair, source: Dictionary, target: Dictionary, added_languages: Collection[str]
    ) -> Framing:
        """`source` and `target` are the dictionaries of `pair`. `added_languages` are not in the parent."""

        def get_token_id(language: str, dictionary: Dictionary) -> int:
            if language not in (*self.languages, *added_languages):
                raise UserError(f"the model has no language token for {language}, only {format_list(self.languages)}")
            return dictionary.ids[self.format_token(language)]

        source_id = target_id = None
        if self.encoder_token:
            source_id = get_token_id(pair.source if self.encoder_token == "src" else pair.target, source)
        if self.has_decoder_token:
            target_id = get_token_id(pair.target, target)
        start_id = target.specials.eos if self.decoder_start is None else self.decoder_start
        if self.position == "replace":
            return Framing(source_last=source_id, decoder_start=target_id or start_id)
        if self.position == "suffix":
            return Framing(decoder_start=target_id or start_id, source_end=source_id, target_end=target_id)
        return Framing(
            source_first=source.specials.bos if self.source_starts_with_bos else source_id,
            decoder_start=start_id,
            target_first=target.specials.bos if self.target_starts_with_bos else target_id,
        )
