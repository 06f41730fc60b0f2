"""Finding a pretrained model's files, in a directory or on the Hugging Face hub."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fairseq.errors import UserError, format_list, import_optional_library

_ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"


@dataclass(frozen=True)
class PretrainedFiles:
    name: str
    revision: str | None  # the hub's commit, or None for a directory

    @classmethod
    def locate(cls, name: str) -> "PretrainedFiles":
        """`name` is a directory, or a hub name with an optional branch, tag or commit, as in owner/model@v1.0."""
        if Path(name).is_dir():
            return cls(name, None)
        name, _, revision = name.partition("@")
        if name.startswith("bert-"):  # the first BERTs had no owner in their names
            name = f"google-bert/{name}"
        source = cls(name, revision or "main")
        if (config := source._download("config.json")) is None:
            source.refuse_adapter_files()
            raise UserError(f"{name} is not a directory, and the hub has no config.json under that name")
        return cls(name, config.parent.name)

    def refuse_adapter_files(self) -> None:
        """Raise UserError for peft adapter files, which transformers would apply and this package would ignore."""
        # Each name costs a request to the hub, where an adapter always has its configuration.
        for name in _ADAPTER_FILES[:1] if self.revision else _ADAPTER_FILES:
            if self.find_file(name):
                raise UserError(
                    f"{self.name} has {name}: give a peft adapter as a local directory with --adapters, or "
                    "merge it into its base model with merge_and_unload(), and save that to a new directory"
                )

    def find_file(self, name: str) -> Path | None:
        if self.revision:
            return self._download(name)
        return path if (path := Path(self.name) / name).is_file() else None

    def get_file(self, *names: str) -> Path:
        """Return the path of the first of `names` that exists, or raise UserError."""
        if (path := next(filter(None, map(self.find_file, names)), None)) is None:
            reason = " on the hub, or with HF_HUB_OFFLINE, in the cache" if self.revision else ""
            raise UserError(f"{self.name} has none of the files {format_list(names)}{reason}")
        return path

    def _download(self, name: str) -> Path | None:
        """Return None only if the model lacks the file. Returning None on a failure would silently change settings."""
        hub = import_optional_library("huggingface_hub", "hub")
        find_in_cache = partial(hub.try_to_load_from_cache, self.name, revision=self.revision)
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self.revision))
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except (hub.errors.RepositoryNotFoundError, hub.errors.RevisionNotFoundError) as error:
            hint = ""
            if isinstance(error, hub.errors.GatedRepoError):
                hint = " Request access on the model's page, and log in with `hf auth login`"
            raise UserError(
                f"{self.name} is not a directory, and the hub refused it: {_format_error(error)}{hint}"
            ) from None
        except hub.errors.HFValidationError as error:
            hint = f" OPUS-MT's + is _ on the hub: try {self.name.replace('+', '_')}" if "+" in self.name else ""
            raise UserError(f"{self.name} is not a directory or a hub name: {_format_error(error)}{hint}") from None
        except (OSError, ValueError) as error:
            if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
                return None  # a mirror's response, which lacks the hub's error code
            is_cache_miss = isinstance(error, hub.errors.LocalEntryNotFoundError)  # whose cause has the hub's response
            cause = _format_error((is_cache_miss and error.__cause__) or error)
            if not isinstance(error, OSError) or not find_in_cache("config.json"):
                message = f"{self.name} is not a directory, and its {name} cannot be downloaded from the hub: {cause}"
            elif hub.constants.HF_HUB_OFFLINE or find_in_cache(name) is hub._CACHED_NO_EXIST:
                return None
            else:
                message = f"{name} of {self.name} is not in the cache, and cannot be downloaded from the hub: {cause}"
                message += " (if the cache contains all model files, set HF_HUB_OFFLINE=1)"
            raise UserError(message) from None


def _format_error(error: BaseException) -> str:
    return " ".join(re.sub(r" \(Request ID: .*?\)", "", str(error)).split())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not contain a JSON object")
    return content


def require_positive_integers(config: dict[str, Any], keys: Iterable[str], path: Path) -> None:
    for key in keys:
        if not isinstance(config.get(key), int) or config[key] < 1:
            raise UserError(f"{path} must set {key} to a positive integer")
