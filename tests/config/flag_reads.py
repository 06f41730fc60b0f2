"""Recording which flags a command reads."""

import sys

from fairseq.config.flags import ConfigSection, get_flag_fields
from fairseq.config.model import ArchitectureConfig
from fairseq.config.task import TaskConfig

# These functions access every field without using it: generated dataclass methods, copying, and validation.
IGNORED_CALLERS = {"__eq__", "__hash__", "__repr__", "replace", "_replace", "__post_init__", "validate", "get_values"}
# Every explicit value in these sections either configures the model or is compared with the checkpoint's value.
COMPARED_SECTIONS = TaskConfig, ArchitectureConfig


def record_flag_reads(monkeypatch):
    """Return a set that receives the name of every field that is read from a config section."""
    read_names = set()

    def record_attribute_read(section, name):
        caller = sys._getframe(1).f_code.co_name
        if (name == "get_explicit_values" and isinstance(section, COMPARED_SECTIONS)) or (
            name == "get_values" and caller == "from_config"
        ):
            read_names.update(get_flag_fields(type(section)))
        elif caller not in IGNORED_CALLERS:
            read_names.add(name)
        return object.__getattribute__(section, name)

    monkeypatch.setattr(ConfigSection, "__getattribute__", record_attribute_read, raising=False)
    return read_names
