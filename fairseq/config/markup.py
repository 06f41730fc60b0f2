"""Flags for inline tags."""

from dataclasses import dataclass

from fairseq.config.flags import ConfigSection, flag, parse_names
from fairseq.errors import UserError


@dataclass(frozen=True)
class MarkupConfig(ConfigSection):
    """Tags"""

    tag_handling: str | None = flag(None, "the input has tags of this syntax", choices=["xml", "html"])
    ignore_tags: tuple[str, ...] = flag((), "do not translate the content of these elements", parse=parse_names)

    def validate(self) -> None:
        if self.ignore_tags and not self.tag_handling:
            raise UserError("--ignore-tags needs --tag-handling")
