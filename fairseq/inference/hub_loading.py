"""Resolving the arguments of `TransformerModel.from_pretrained` to a checkpoint, a data-bin and a text pipeline."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fairseq.checkpoints.checkpoint import Checkpoint
from fairseq.checkpoints.formats.transformers_config import is_transformers_model
from fairseq.config.checkpoint_paths import RELEASED_NAME, locate_checkpoint
from fairseq.config.flags import raise_problems
from fairseq.config.keywords import convert_keywords
from fairseq.config.requirements import REQUIREMENTS, find_unmet_requirements
from fairseq.errors import UserError
from fairseq.inference.hub_keywords import (
    KEYWORD_FIELDS,
    KEYWORD_SECTIONS,
    LOAD_KEYWORDS,
    convert_call_keywords,
    get_non_default_names,
)

# The file names of the subword model in pretrained models, by flag.
_SUBWORD_FILES = {
    "sentencepiece_model": ("sentencepiece.bpe.model", "sentencepiece.model", "sentence.bpe.model", "spm.model"),
    "bpe_codes": ("bpecodes", "code"),
}


def resolve_load_values(
    location: str | Path, checkpoint_file: str | None, data_name_or_path: str | Path, keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the values of all flags. The arguments are those of `from_pretrained`."""
    keywords, data = dict(keywords), str(data_name_or_path)
    path = _append_revision(location, keywords.pop("revision", None))
    paths = _locate_checkpoints(path, checkpoint_file)
    values = {**convert_call_keywords(keywords, LOAD_KEYWORDS), "path": os.pathsep.join(map(str, paths))}
    directory = path.parent if path.is_file() else path
    if not is_transformers_model(paths[0]):
        values = _add_stored_pipeline(values, paths[0], directory)
    if data != ".":  # as in upstream, it is relative to the model's directory only if it starts with a dot
        values["data"] = str(directory / data) if data.startswith(".") else data
    raise_problems(list(find_unmet_requirements(REQUIREMENTS, get_non_default_names(values), values, values)))
    return values


def _append_revision(location: str | Path, revision: str | None) -> Path:
    path = Path(location)
    if revision is None:
        return path
    if path.exists() or "@" in str(path):
        raise UserError(f"revision={revision!r} needs a hub name without @, not {location}")
    return Path(f"{path}@{revision}")


def _locate_checkpoints(path: Path, checkpoint_file: str | None) -> list[Path]:
    """`checkpoint_file` may list the members of an ensemble. It is ignored if `path` is already that model."""
    paths = [path / name for name in (checkpoint_file or RELEASED_NAME).split(os.pathsep)]
    is_redundant = checkpoint_file in (RELEASED_NAME, path.name) and (path.is_file() or is_transformers_model(path))
    if not paths[0].is_file() and (checkpoint_file is None or is_redundant):
        return [Path(locate_checkpoint(str(path)))]
    return paths


def _add_stored_pipeline(values: dict[str, Any], checkpoint_path: Path, directory: Path) -> dict[str, Any]:
    """Upstream's checkpoints may name the tokenizer and the subword model that they were trained with."""
    settings = Checkpoint.load(checkpoint_path).settings
    defaults = {name: settings.get(name) for name in ("bpe", "tokenizer")}
    bpe = values.get("bpe") or defaults["bpe"]
    if bpe in KEYWORD_FIELDS["bpe"].metadata["flag"].choices and values.keys().isdisjoint(_SUBWORD_FILES):
        name = "sentencepiece_model" if bpe == "sentencepiece" else "bpe_codes"
        candidates = [*(directory / file_name for file_name in _SUBWORD_FILES[name]), Path(settings.get(name, ""))]
        defaults[name] = next(filter(Path.is_file, candidates), None)
        defaults["bpe"] = bpe if defaults[name] else None  # without its file, the text must be in subwords already
    return {**convert_keywords(defaults, KEYWORD_SECTIONS), **values}
