"""The glossaries of a server: the operator's files, and those that clients upload."""

import json
import logging
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path

from starlette.exceptions import HTTPException

from fairseq.config.lang_pair import LangPair
from fairseq.config.server import LimitsConfig
from fairseq.documents.glossary_files import read_glossary
from fairseq.errors import UserError, get_user_message
from fairseq.server.accounts import Account
from fairseq.server.languages import get_public_code
from fairseq.server.reloading import FileVersion, get_file_version
from fairseq.text.glossary import Glossary
from fairseq.text.language_codes import is_same_language
from fairseq.utils.files import write_atomically

logger = logging.getLogger(__name__)

_FILE_SUFFIXES = (".tsv", ".csv", ".tbx")
_UPLOAD_DIRECTORY = "uploaded"
_DICTIONARY_OVERHEAD_BYTES = 64  # counted for each pair, so that the size limit also bounds their number

type Dictionaries = Mapping[LangPair, Glossary]


def _format_time(time: datetime) -> str:
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def format_entries(glossary: Glossary) -> str:
    """Return TSV, which needs no quoting because a normalized term has no tab or line break."""
    return "\n".join(map("\t".join, glossary.entries))


def normalize_pair(source: str, target: str) -> LangPair:
    return LangPair(get_public_code(source).lower(), get_public_code(target).lower())


@dataclass(frozen=True)
class StoredGlossary:
    """Immutable, so a request keeps its version."""

    id: str
    name: str
    dictionaries: Dictionaries
    owner: str | None  # the name of the account that uploaded it, or None for the operator's files
    creation_time: str = field(default_factory=lambda: _format_time(datetime.now(UTC)))

    @cached_property
    def size(self) -> int:
        """In bytes of TSV."""
        sizes = (len(format_entries(glossary).encode()) for glossary in self.dictionaries.values())
        return sum(sizes) + _DICTIONARY_OVERHEAD_BYTES * len(self.dictionaries)

    def find_dictionary(self, pair: LangPair) -> Glossary | None:
        """A dictionary for `en` also serves `en-GB`, unless there is one for that variant."""
        if (pair := normalize_pair(*pair.languages)) in self.dictionaries:
            return self.dictionaries[pair]
        matches = (
            glossary
            for known_pair, glossary in self.dictionaries.items()
            if all(map(is_same_language, known_pair.languages, pair.languages))
        )
        return next(matches, None)


def select_dictionary(glossaries: Sequence[StoredGlossary], pair: LangPair) -> Glossary:
    """Return the entries of all `glossaries` for `pair`. For a term that several have, the first applies."""
    dictionaries = []
    for glossary in glossaries:
        if (dictionary := glossary.find_dictionary(pair)) is None:
            raise UserError(f"the glossary {glossary.id} has no dictionary for {normalize_pair(*pair.languages)}")
        dictionaries.append(dictionary)
    return dictionaries[0] if len(dictionaries) == 1 else _merge_dictionaries(*dictionaries)


@lru_cache(maxsize=8)
def _merge_dictionaries(*dictionaries: Glossary) -> Glossary:
    return Glossary(chain.from_iterable(dictionary.entries for dictionary in dictionaries))


class GlossaryStore:
    """Thread-safe. Its dictionaries are replaced and never modified, so reading needs no lock."""

    def __init__(self, directory: Path | None, limits: LimitsConfig) -> None:
        self._directory, self._write_lock = directory, threading.Lock()
        self._max_count, self._max_bytes = limits.max_glossaries, limits.max_glossary_bytes
        self._uploaded: dict[str, StoredGlossary] = {}
        self._from_files: dict[str, StoredGlossary] = {}
        self._file_versions: dict[Path, FileVersion] = {}
        self._file_glossaries: dict[Path, StoredGlossary] = {}  # each with one dictionary
        if directory:
            directory.mkdir(parents=True, exist_ok=True)
            uploads = map(_read_upload, (directory / _UPLOAD_DIRECTORY).glob("*.json"))
            self._uploaded = {glossary.id: glossary for glossary in uploads if glossary}
            self.reload()

    def list_glossaries(self, account: Account) -> list[StoredGlossary]:
        glossaries = chain(self._from_files.values(), self._uploaded.values())
        return sorted(
            (glossary for glossary in glossaries if _can_read(account, glossary)),
            key=lambda glossary: glossary.creation_time,
        )

    def get_glossary(self, account: Account, glossary_id: str) -> StoredGlossary:
        """The error is the same whether the glossary is absent or belongs to another account."""
        glossary = self._uploaded.get(glossary_id) or self._from_files.get(glossary_id)
        if glossary is None or not _can_read(account, glossary):
            raise HTTPException(404, f"there is no glossary {glossary_id[:80]!r}")
        return glossary

    def create_glossary(self, account: Account, name: str, dictionaries: Dictionaries) -> StoredGlossary:
        with self._write_lock:
            return self._save_glossary(StoredGlossary(str(uuid.uuid4()), name, dictionaries, account.name))

    def update_glossary(
        self,
        account: Account,
        glossary_id: str,
        update: Callable[[Dictionaries], Dictionaries],
        name: str | None = None,
    ) -> StoredGlossary:
        with self._write_lock:
            glossary = self._get_writable(account, glossary_id)
            dictionaries = update(glossary.dictionaries)
            return self._save_glossary(replace(glossary, name=name or glossary.name, dictionaries=dictionaries))

    def delete_glossary(self, account: Account, glossary_id: str) -> None:
        with self._write_lock:
            if path := self._get_upload_path(self._get_writable(account, glossary_id)):
                path.unlink(missing_ok=True)
            self._uploaded = {key: glossary for key, glossary in self._uploaded.items() if key != glossary_id}

    def reload(self) -> None:
        """Read the operator's files that have changed. A faulty one is logged, and keeps its previous entries."""
        if self._directory is None:
            return
        paths = (path for path in self._directory.glob("[!.]*") if path.suffix.lower() in _FILE_SUFFIXES)
        versions = {path: get_file_version(path) for path in sorted(paths)}
        if versions == self._file_versions:
            return
        previous_versions, self._file_versions = self._file_versions, versions
        file_glossaries, merged = dict[Path, StoredGlossary](), dict[str, StoredGlossary]()
        for path, version in versions.items():
            changed = _read_file(path) if version != previous_versions.get(path) else None
            if glossary := changed or self._file_glossaries.get(path):
                file_glossaries[path], first = glossary, merged.get(glossary.id, glossary)
                merged[glossary.id] = replace(first, dictionaries={**glossary.dictionaries, **first.dictionaries})
        self._file_glossaries, self._from_files = file_glossaries, merged

    def _get_writable(self, account: Account, glossary_id: str) -> StoredGlossary:
        if (glossary := self.get_glossary(account, glossary_id)).owner != account.name:
            raise HTTPException(403, f"the glossary {glossary_id} is read-only for this key")
        return glossary

    def _get_upload_path(self, glossary: StoredGlossary) -> Path | None:
        """The id is a UUID that the server generated."""
        return self._directory and self._directory / _UPLOAD_DIRECTORY / f"{glossary.id}.json"

    def _save_glossary(self, glossary: StoredGlossary) -> StoredGlossary:
        uploaded = self._uploaded | {glossary.id: glossary}
        owned = [other for other in uploaded.values() if other.owner == glossary.owner]
        if glossary.id not in self._uploaded and len(owned) > self._max_count:
            raise HTTPException(413, f"a key can have at most {self._max_count:,} glossaries; delete one")
        if sum(other.size for other in owned) > self._max_bytes:
            raise HTTPException(413, f"a key's glossaries can have at most {self._max_bytes:,} bytes in total")
        if path := self._get_upload_path(glossary):
            try:
                _write_upload(path, glossary)
            except (UserError, OSError) as error:  # its message has the server's paths
                logger.error(get_user_message(error))
                raise HTTPException(507, "the server cannot store the glossary") from None
        self._uploaded = uploaded
        return glossary


def _can_read(account: Account, glossary: StoredGlossary) -> bool:
    """Another account's upload must be named by its id, so that a pattern such as `*` does not reveal it."""
    if glossary.owner is None:
        return account.can_use_glossary(glossary.id)
    return glossary.owner == account.name or glossary.id in (account.default_glossary, *account.glossaries)


def _read_file(path: Path) -> StoredGlossary | None:
    """Read NAME.SOURCE-TARGET.SUFFIX, or log why it is not served."""
    name, _, pair_text = path.stem.rpartition(".")
    pair = None
    with suppress(UserError):
        pair = LangPair.parse(pair_text)
    if not (name and pair):
        logger.error(f"{path} is not served: its name needs the languages, as in {path.stem}.en-de{path.suffix}")
        return None
    try:
        dictionaries = {normalize_pair(*pair.languages): read_glossary(path, pair)}
        return StoredGlossary(
            name, name, dictionaries, None, _format_time(datetime.fromtimestamp(path.stat().st_mtime, UTC))
        )
    except (UserError, OSError) as error:
        logger.error(f"cannot read the glossary {name}: {get_user_message(error)}")
        return None


def _write_upload(path: Path, glossary: StoredGlossary) -> None:
    record = {
        "name": glossary.name,
        "owner": glossary.owner,
        "creation_time": glossary.creation_time,
        "dictionaries": [[*pair.languages, entries.entries] for pair, entries in glossary.dictionaries.items()],
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(record, ensure_ascii=False), encoding="utf-8")


def _read_upload(path: Path) -> StoredGlossary | None:
    try:
        record = json.loads(path.read_bytes())
        dictionaries = {LangPair(source, target): Glossary(pairs) for source, target, pairs in record["dictionaries"]}
        return StoredGlossary(path.stem, record["name"], dictionaries, record["owner"], record["creation_time"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        logger.error(f"{path} is damaged, and is not served: {type(error).__name__}")
        return None
