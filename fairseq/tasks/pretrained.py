"""A task's record of the pretrained models whose weights are external to its checkpoints."""

import os
from dataclasses import dataclass, field
from typing import Annotated, Any

from fairseq.config.lang_pair import LangPair
from fairseq.errors import UserError, format_list
from fairseq.utils.serialization import Key


@dataclass(frozen=True)
class PretrainedSpec:
    """A translation model in transformers' format."""

    name: Annotated[str, Key("name")]  # a hub name, or a directory's absolute path
    revision: Annotated[str | None, Key("revision")]
    source_languages: Annotated[list[str], Key("sources")]  # empty if any code is accepted
    target_languages: Annotated[list[str], Key("targets")]
    token_template: Annotated[str, Key("token")]
    source_starts_with_bos: Annotated[bool, Key("starts_source")]
    target_starts_with_bos: Annotated[bool, Key("starts_target")]
    decoder_start: Annotated[int, Key("decoder_start")]
    search_defaults: Annotated[dict[str, Any], Key("search")]  # by flag name
    is_sentence_level: Annotated[bool, Key("drops_sentences")]  # whether it was trained on single sentences
    fingerprint: Annotated[int | None, Key("fingerprint")] = None  # of a sample of the weights, once they are read
    checksum: Annotated[int | None, Key("checksum")] = None  # of all the weights, once they are frozen for training
    # The text before each source, by "SOURCE-TARGET", or for any source language by "*-TARGET".
    prompts: Annotated[dict[str, str], Key("prompts")] = field(default_factory=dict)

    def get_prompt(self, pair: LangPair) -> str:
        """`pair` has the model's language codes. The result is empty if the model has no prompts."""
        prompt = self.prompts.get(f"{pair.source}-{pair.target}") or self.prompts.get(f"*-{pair.target}", "")
        if self.prompts and not prompt:
            raise UserError(f"{self.name} has no task prefix for {pair}, only for {format_list(self.prompts)}")
        return prompt

    def get_languages(self, side: str) -> list[str]:
        return self.source_languages if side == "encoder" else self.target_languages


@dataclass(frozen=True)
class BertSpec:
    """One BERT. Its fingerprint and checksum are known once its weights are read."""

    name: Annotated[str, Key("name")]
    revision: Annotated[str | None, Key("revision")]
    config: Annotated[dict[str, Any], Key("config")]
    fingerprint: Annotated[int | None, Key("fingerprint")] = None
    checksum: Annotated[int | None, Key("checksum")] = None

    def has_name(self, name: str) -> bool:
        """Whether `name` is this BERT's directory or hub name. The recorded commit applies, whatever follows an @."""
        hub_name = name.partition("@")[0]
        is_same_directory = os.path.realpath(name) == os.path.realpath(self.name)
        return is_same_directory or self.name in (hub_name, f"google-bert/{hub_name}")
