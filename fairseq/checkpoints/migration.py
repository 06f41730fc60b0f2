"""Upgrading a checkpoint's `fairseq_adapters` entry to the current format version, once, when it is loaded."""

from collections.abc import Mapping
from typing import Any


def migrate_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return `record` with the keys that older versions lack. Version 1's `adapters` are derived from its tensors."""
    migrated = {"source_profiles": {}, "berts": {}, "published": None, "is_foreign": False, **record}
    if (run := record.get("run")) and "data" not in run:  # from before version 3
        migrated["run"] = run = {"has_grouped_defaults": True, **run}
        domains = [name for name in record.get("adapters", ()) if name.startswith("domain:")]
        if not run["finetune"] and len(domains) == 1:  # a model's only domain applied by default
            run["domain"] = domains[0].removeprefix("domain:")
    return migrated
