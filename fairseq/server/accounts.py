"""API keys, and the adapters and glossaries to which --api-keys binds each."""

import hmac
import logging
import re
import secrets
import tomllib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException

from fairseq.config.server import ServerConfig, is_loopback
from fairseq.errors import UserError, format_list
from fairseq.server.reloading import FileVersion, get_file_version
from fairseq.utils.text_files import read_lines

logger = logging.getLogger(__name__)

NO_ADAPTER = "none"  # selects the bare parent, even if the key has a default adapter
_MIN_PUBLIC_KEY_LENGTH = 16
_FIELD_TYPES = {"key": str, "adapters": list, "default_adapter": str, "glossaries": list, "default_glossary": str}


@dataclass(frozen=True)
class Account:
    """What one key may use. `adapters` and `glossaries` are shell patterns, and a default needs no pattern."""

    name: str
    adapters: tuple[str, ...] = ()
    default_adapter: str | None = None
    glossaries: tuple[str, ...] = ()
    default_glossary: str | None = None

    def can_use_adapter(self, name: str) -> bool:
        return name == self.default_adapter or any(fnmatchcase(name, pattern) for pattern in self.adapters)

    def can_use_glossary(self, name: str) -> bool:
        return name == self.default_glossary or any(fnmatchcase(name, pattern) for pattern in self.glossaries)


ANONYMOUS = Account("")  # has only the bare parent
_UNRESTRICTED = Account("", adapters=("*",), glossaries=("*",))  # of a server without keys


class AccountStore:
    """Keys are looked up by their HMAC under a random secret, so the duration of a lookup reveals nothing of them."""

    def __init__(self, config: ServerConfig) -> None:
        self._path, self._secret = config.api_keys, secrets.token_bytes(32)
        self._min_key_length = 1 if is_loopback(config.host) else _MIN_PUBLIC_KEY_LENGTH
        self._accounts: dict[bytes, Account] = {}
        self._version: FileVersion | None = None
        self.reload()

    @property
    def requires_key(self) -> bool:
        return self._path is not None

    def authenticate(self, key: str | None) -> Account:
        if not self.requires_key:
            return _UNRESTRICTED
        if account := self._accounts.get(self._compute_digest(key or "")):
            return account
        raise HTTPException(403, "the API key is invalid" if key else "an API key is required")

    def reload(self) -> None:
        """Read the file if it has changed. If that raises an error, the previous keys remain valid."""
        if self._path is None or (version := get_file_version(self._path)) == self._version:
            return
        self._version, accounts = version, dict[bytes, Account]()
        for name, table in _read_tables(self._path).items():
            key, account = self._parse_account(name, table, f"{self._path}, [{name}]")
            if (other := accounts.setdefault(self._compute_digest(key), account)) is not account:
                raise UserError(f"{self._path}: [{other.name}] and [{name}] have the same key")
        self._accounts = accounts
        logger.info(f"read {len(accounts):,} API keys from {self._path}")

    def _compute_digest(self, key: str) -> bytes:
        return hmac.digest(self._secret, key.encode(), "sha256")

    def _parse_account(self, name: str, table: dict[str, Any], location: str) -> tuple[str, Account]:
        for field_name, value in table.items():
            if field_name not in _FIELD_TYPES:
                raise UserError(f"{location} has an unknown field; the fields are {format_list(_FIELD_TYPES)}")
            if not (isinstance(value, _FIELD_TYPES[field_name]) and all(isinstance(item, str) for item in value)):
                expected = "a list of strings" if _FIELD_TYPES[field_name] is list else "a string"
                raise UserError(f"{location}: {field_name} must be {expected}")
        if not re.fullmatch("[!-~]+", key := table.get("key", "")):
            raise UserError(f"{location} needs a key of ASCII characters without spaces")
        if len(key) < self._min_key_length:
            raise UserError(f"{location}: outside loopback, a key needs at least {self._min_key_length} characters")
        adapters, glossaries = tuple(table.get("adapters", ())), tuple(table.get("glossaries", ()))
        return key, Account(name, adapters, table.get("default_adapter"), glossaries, table.get("default_glossary"))


def _read_tables(path: Path) -> dict[str, dict[str, Any]]:
    """No message quotes the file's values, which may be keys."""
    try:
        tables = tomllib.loads("\n".join(read_lines(path)))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None
    # An empty file is refused, because an editor that saves in place truncates the file first.
    if not tables or not all(name and isinstance(table, dict) for name, table in tables.items()):
        raise UserError(f'{path} must have a table for each client, as in [acme] followed by key = "..."')
    return tables
