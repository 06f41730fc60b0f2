"""Flags for a directory of adapters that are selected by name."""

from dataclasses import dataclass
from pathlib import Path

from fairseq.config.flags import ConfigSection, flag


@dataclass(frozen=True)
class AdapterStoreConfig(ConfigSection):
    """Adapter directory"""

    adapter_dir: Path | None = flag(
        None, "a directory of adapter files (NAME.safetensors) and peft directories, which requests select by NAME"
    )
    adapter_cache_mb: int = flag(2048, "the megabytes of --adapter-dir's adapters that stay loaded", at_least=1)
    adapter_cache_count: int = flag(512, "the number of --adapter-dir's adapters that stay loaded", at_least=1)


@dataclass(frozen=True)
class AdapterChoiceConfig(ConfigSection):
    """Adapter of a call"""

    adapter: str | None = flag(None, "the name of an adapter in adapter_dir (default: the parent alone)")
