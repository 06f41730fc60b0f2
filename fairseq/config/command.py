"""Which flags a command accepts, and how their values become its config."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fairseq.config.commands import CommandConfig
from fairseq.config.flags import ConfigSection, format_flag, get_flag_fields, raise_problems
from fairseq.config.keywords import convert_keywords
from fairseq.config.model import ArchitectureConfig
from fairseq.config.requirements import REQUIREMENTS, Requirement, find_unmet_requirements
from fairseq.config.task import TaskConfig
from fairseq.config.upstream_flags import explain_refusals, find_enabled_features, get_ignored_flags

type Sections = Sequence[type[ConfigSection]]


@dataclass(frozen=True)
class Command[Config: CommandConfig]:
    name: str
    description: str
    config_type: type[Config]
    main_sections: Sections  # explained by --help, which only names the flags of the config's other sections
    omitted_sections: Sections = ()  # in the config, but not accepted
    unused_sections: Sections = ()  # of other commands: accepted without effect, so that a script can share its flags
    # Exceptions within the accepted sections, by field name. Help shows neither kind.
    unused_flags: Sequence[str] = ()  # accepted without effect
    refused_flags: Mapping[str, str] = field(default_factory=dict)  # with the remedy; only the default is accepted
    requirements: Sequence[Requirement] = ()  # in addition to REQUIREMENTS

    @cached_property
    def other_sections(self) -> Sections:
        excluded = {*self.main_sections, *self.omitted_sections}
        return [section for section in self.config_type.list_sections() if section not in excluded]

    @property
    def sections(self) -> Sections:
        return *self.main_sections, *self.other_sections, *self.unused_sections

    @property
    def positional_name(self) -> str | None:
        """The flag whose value may also be a positional argument."""
        flag_fields = get_flag_fields(*self.main_sections)
        return next((name for name, flag_field in flag_fields.items() if flag_field.metadata["flag"].positional), None)

    @cached_property
    def effective_flags(self) -> set[str]:
        """The field names of the flags that have an effect."""
        names = get_flag_fields(*self.main_sections, *self.other_sections).keys()
        return names - {*self.unused_flags, *self.refused_flags}

    def find_problems(self, values: Mapping[str, Any], first_values: Mapping[str, Any]) -> Iterator[str]:
        """Yield a message for each invalid or ineffective flag. `first_values` has each flag's first occurrence."""
        for section in self.sections:
            yield from section.find_problems(values)
        flag_fields = get_flag_fields(*self.sections)
        changed_names = [name for name, value in values.items() if value != flag_fields[name].default]
        for name in filter(self.refused_flags.__contains__, changed_names):
            yield f"{format_flag(name)} is not supported by this command: {self.refused_flags[name]}"
        yield from find_unmet_requirements(
            [*REQUIREMENTS, *self.requirements], self.effective_flags.intersection(changed_names), values, first_values
        )

    def convert_keywords(self, keywords: Mapping[str, Any]) -> Config:
        """Build the config from the Python API's keywords, under the same rules as a command line."""
        flag_fields, upstream_names = get_flag_fields(*self.sections), dict(get_ignored_flags())
        other_texts = {format_flag(name): [str(value)] for name, value in keywords.items() if name not in flag_fields}
        values = convert_keywords({name: keywords[name] for name in keywords if name in flag_fields}, self.sections)
        # False is the absence of a switch, except where it contradicts a preset or a checkpoint.
        model_names = get_flag_fields(ArchitectureConfig, TaskConfig)
        values = {name: value for name, value in values.items() if value is not False or name in model_names}
        unknown_names = [name for name in other_texts if name not in upstream_names]
        raise_problems(
            [
                *find_enabled_features(other_texts),
                *self.find_problems(values, values),
                *explain_refusals(unknown_names, list(map(format_flag, flag_fields))),
            ]
        )
        return self.config_type.from_values(values)
