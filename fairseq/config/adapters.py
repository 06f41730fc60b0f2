"""Flags for adapters."""

import re
from dataclasses import dataclass
from pathlib import Path

from fairseq.config.flags import ConfigSection, flag, parse_integers, parse_names
from fairseq.config.lang_pair import validate_language
from fairseq.errors import UserError


def validate_name(name: str) -> str:
    """Validate the name of a family, a domain or an adapter type, which becomes part of tensor names."""
    if not re.fullmatch(r"\w[\w-]*", name):
        raise UserError(f"{name!r} cannot be a name: use letters, digits, '_' and '-'")
    return name


def parse_family(text: str) -> tuple[str, tuple[str, ...]]:
    name, _, members = text.partition("=")
    if not parse_names(members):
        raise UserError(f"cannot read {text!r} as a family: write germanic=de,en")
    return validate_name(name), tuple(map(validate_language, parse_names(members)))


def parse_layer_indices(text: str) -> tuple[int, ...]:
    return () if text == "none" else parse_integers(text)


@dataclass(frozen=True)
class AdapterConfig(ConfigSection):
    """Adapters"""

    finetune: bool = flag(False, "freeze the parent (--restore-file or --finetune-from-model) and train adapters")
    adapter_latent_size: int = flag(
        64, "the width of a new bottleneck, or the size of an --adapter-type", at_least=1, at_most=65536
    )
    lora_rank: int = flag(
        0, "new adapters are LoRA of this rank, such as 16, and not bottlenecks", at_least=0, at_most=1024
    )
    lora_alpha: float | None = flag(
        None, "scale new LoRA adapters by this value / --lora-rank (default: the rank)", at_least=0, at_most=65536
    )
    adapter_type: str | None = flag(
        None, "the type of new adapters: bottleneck, lora, or one that --user-dir registers", parse=validate_name
    )
    adapter_kind: str | None = flag(
        None, "default: the checkpoint's, or language", choices=["language", "pair", "family"]
    )
    adapter_families: tuple[tuple[str, tuple[str, ...]], ...] = flag(
        (), "as in germanic=de,en slavic=cs,pl", parse=parse_family, many=True
    )
    encoder_adapter_layers: tuple[int, ...] | None = flag(
        None,
        "indices of the layers that get new adapters, as in 4,5, or none (default: all)",
        parse=parse_layer_indices,
        at_least=0,
    )
    decoder_adapter_layers: tuple[int, ...] | None = flag(
        None, "the same for the decoder", parse=parse_layer_indices, at_least=0
    )


@dataclass(frozen=True)
class AdapterFilesConfig(ConfigSection):
    """Adapter files"""

    adapters: tuple[Path, ...] = flag(
        (),
        "adapter files or peft directories to load onto their parent; "
        "training keeps a file's adapters frozen, and starts its new adapters from a peft directory",
        many=True,
    )

    @property
    def file_paths(self) -> list[Path]:
        """`adapters` without peft directories."""
        return [path for path in self.adapters if not path.is_dir()]


@dataclass(frozen=True)
class DomainConfig(ConfigSection):
    """Domain"""

    domain: str | None = flag(
        None, "the domain to use or train, or none (default at inference: that of --adapters)", parse=validate_name
    )
