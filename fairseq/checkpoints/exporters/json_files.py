"""The JSON files of an exported directory."""

import json
from pathlib import Path
from typing import Any


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, ensure_ascii=False, indent=2) + "\n", encoding="utf-8")


def remove_path_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a config of transformers without the settings in which it records where its files were."""
    return {name: value for name, value in settings.items() if not name.endswith(("name_or_path", "_file", "_spm"))}
