"""Flags for translating documents."""

from dataclasses import dataclass
from pathlib import PurePath

from fairseq.config.flags import ConfigSection, flag

SUFFIXES_BY_FORMAT = {
    "html": (".html", ".htm", ".xhtml"),
    "xliff": (".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff"),
    "po": (".po", ".pot"),
    "srt": (".srt",),
}


@dataclass(frozen=True)
class DocumentConfig(ConfigSection):
    """Documents"""

    input_format: str | None = flag(
        None,
        "translate --input as this kind of document, or as lines of text (default: by its suffix)",
        choices=[*SUFFIXES_BY_FORMAT, "text"],
    )

    def select_format(self, path: str) -> str | None:
        """Return the document format of the file at `path`, or None for lines of text."""
        if self.input_format:
            return None if self.input_format == "text" else self.input_format
        suffix = PurePath(path).suffix.lower()
        return next((name for name, suffixes in SUFFIXES_BY_FORMAT.items() if suffix in suffixes), None)
