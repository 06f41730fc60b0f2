"""Flags for terminology."""

from dataclasses import dataclass
from pathlib import Path

from fairseq.config.flags import ConfigSection, flag


@dataclass(frozen=True)
class GlossaryConfig(ConfigSection):
    """Terminology"""

    glossary: Path | None = flag(None, "a TSV, CSV or TBX file of terms that the translation must use")
