"""A data-bin directory: dictionaries and binarized files in upstream's format, and a manifest that describes them."""

import json
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from fairseq.config.lang_pair import LangPair
from fairseq.data.indexed import IndexedSentences, append_suffix
from fairseq.errors import UserError, format_list
from fairseq.text.dictionary import Dictionary
from fairseq.text.pipeline import TARGET_SIDE, TextPipeline
from fairseq.text.subword_tokenizers import JsonSubwordTokenizer, get_tokenizer_class
from fairseq.utils.serialization import Key, from_record, to_record
from fairseq.utils.text_files import read_lines, require_aligned

FORMAT_VERSION = 3  # a directory is written with the lowest version that can represent it
MANIFEST = "manifest.json"
TEXT_SUFFIX = ".txt"


def get_dictionary_name(language: str) -> str:
    return f"dict.{language}.txt"


def get_subword_model_name(bpe: str | None, language: str | None = None) -> str:
    """Return the filename of the shared subword model, or of the per-language model of `language`."""
    filename = get_tokenizer_class(bpe, is_language_model=bool(language)).filename
    return filename.replace(".", f".{language}.") if language else filename


def _read_subword_model(path: Path, expected_checksum: int) -> bytes:
    model = path.read_bytes() if path.exists() and expected_checksum else b""
    if zlib.crc32(model) != expected_checksum:
        raise ValueError(f"{path.name} is missing, or does not match its recorded checksum")
    return model


def _read_pipeline(directory: Path, record: dict[str, Any]) -> TextPipeline:
    """Load the pipeline of a manifest's `record`, which stores checksums instead of the subword models."""
    bpe = record["bpe"]
    model = _read_subword_model(directory / get_subword_model_name(bpe), record["subword_model"])
    language_models = {
        language: _read_subword_model(directory / get_subword_model_name(bpe, language), checksum)
        for language, checksum in record.get("own_models", {}).items()
    }
    return from_record(TextPipeline, record | {"subword_model": model, "own_models": language_models})


def _write_subword_models(directory: Path, pipeline: TextPipeline) -> None:
    (directory / get_subword_model_name(pipeline.bpe)).write_bytes(pipeline.subword_model)
    for language, model in pipeline.language_models.items():
        (directory / get_subword_model_name(pipeline.bpe, language)).write_bytes(model)


def compute_file_checksum(path: Path) -> int:
    """Return the CRC-32 of the first MiB, which detects different token ids in constant time."""
    with path.open("rb") as stream:
        return zlib.crc32(stream.read(1 << 20))


def read_stored_text(path: Path) -> list[str]:
    """Read a data-bin's `.txt` file without checking for carriage returns, so its lines match the binarized ones."""
    return list(read_lines(path, check_line_endings=False))


@dataclass(frozen=True)
class ManifestEntry:
    """The metadata of one binarized file."""

    language: Annotated[str, Key("language")]
    dictionary: Annotated[str, Key("dictionary")]  # the dictionary's fingerprint
    dictionary_size: Annotated[int, Key("dictionary_size")]
    checksum: Annotated[int, Key("checksum")]
    # The content of its `.txt` file: "raw" text, the input "tokens", or None if there is no such file.
    text: Annotated[str | None, Key("text")]


@dataclass
class DataBin:
    path: Path
    pipeline: TextPipeline | None = None
    entries: dict[str, ManifestEntry] = field(default_factory=dict)
    dictionaries_include_specials: bool = False
    _dictionaries: dict[bytes, Dictionary] = field(default_factory=dict)

    @classmethod
    def open(cls, path: Path) -> "DataBin":
        """Read the manifest in `path`. Upstream's data-bins have none, and therefore no `pipeline` and no `entries`."""
        if not path.is_dir():
            raise UserError(f"{path} is not a directory; it should be the --destdir of fairseq-preprocess")
        if not (path / MANIFEST).exists():
            return cls(path)
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            version = int(manifest["format_version"])
            if version <= FORMAT_VERSION:
                pipeline = None if manifest["pipeline"] is None else _read_pipeline(path, manifest["pipeline"])
                entries = {name: from_record(ManifestEntry, record) for name, record in manifest["files"].items()}
                return cls(path, pipeline, entries, manifest.get("bert_dictionaries", False))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{path / MANIFEST} is damaged or out of date ({error}); preprocess into a new directory"
            ) from None
        raise UserError(f"{path} has format version {version}, which needs a newer fairseq-adapters")

    def write_manifest(self, directory: Path) -> None:
        files = {name: to_record(entry) for name, entry in sorted(self.entries.items())}
        manifest: dict[str, Any] = {"format_version": 1, "pipeline": None, "files": files}
        if self.dictionaries_include_specials:
            manifest |= {"format_version": 2, "bert_dictionaries": True}
        if pipeline := self.pipeline:
            manifest["pipeline"] = settings = to_record(pipeline)
            settings["subword_model"] = zlib.crc32(pipeline.subword_model)
            checksums = {language: zlib.crc32(model) for language, model in settings.pop("own_models").items()}
            if checksums or isinstance(pipeline.subword_tokenizer, JsonSubwordTokenizer):
                manifest["format_version"], settings["own_models"] = 3, checksums
            if pipeline.has_subword_model:
                _write_subword_models(directory, pipeline)
        (directory / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")

    @property
    def has_target_tokenizer(self) -> bool:
        return self.pipeline is not None and TARGET_SIDE in self.pipeline.language_models

    def list_languages(self) -> list[str]:
        return sorted(path.name.removeprefix("dict.").removesuffix(".txt") for path in self.path.glob("dict.*.txt"))

    def get_dictionary_path(self, language: str) -> Path:
        return self.path / get_dictionary_name(language)

    def load_dictionary(self, language: str) -> Dictionary:
        path = self.get_dictionary_path(language)
        if not path.exists():
            raise UserError(f"{path} is missing: {self.path} has the languages {format_list(self.list_languages())}")
        content = path.read_bytes()  # a hundred languages often share one dictionary, which is then parsed once
        if content not in self._dictionaries:
            self._dictionaries[content] = Dictionary.load(path, self.dictionaries_include_specials)
        return self._dictionaries[content]

    def list_pairs(self, split: str) -> list[LangPair]:
        """Return the language pairs in the filenames of `split`."""
        pairs = []
        for name in sorted(path.name for path in self.path.glob("*.idx")):
            if match := re.fullmatch(rf"{re.escape(split)}\.([^.]+)\.([^.]+)\.idx", name):
                pair, language = match.groups()
                if pair.startswith(f"{language}-"):
                    pairs.append(LangPair(language, pair.removeprefix(f"{language}-")))
        return list(dict.fromkeys(pairs))

    def find_prefix(self, split: str, pair: LangPair, language: str) -> Path | None:
        """Return the path prefix of the files for `language`, or None. The files of de-en are also used for en-de."""
        for stored_pair in (pair,) if self.has_target_tokenizer else (pair, pair.reversed):
            stems = [self.path / f"{split}.{stored_pair}.{side}" for side in pair.languages]
            if any(append_suffix(stem, suffix).exists() for stem in stems for suffix in (".idx", ".bin")):
                prefix = self.path / f"{split}.{stored_pair}.{language}"
                return prefix if any(append_suffix(prefix, suffix).exists() for suffix in (".idx", ".bin")) else None
        return None

    def open_sentences(self, prefix: Path, dictionary: Dictionary) -> IndexedSentences:
        """Open a binarized file. Raise UserError if the manifest records another checksum or dictionary for it."""
        sentences = IndexedSentences.open(prefix, len(dictionary))
        if entry := self.entries.get(prefix.name):
            dictionary_path = self.get_dictionary_path(entry.language)
            if compute_file_checksum(sentences.path) != entry.checksum:
                raise UserError(
                    f"{sentences.path} is not the file that was binarized with {dictionary_path}: it is damaged or was "
                    "replaced; run fairseq-preprocess again"
                )
            if dictionary.compute_fingerprint(entry.dictionary_size) != entry.dictionary:
                raise UserError(f"{sentences.path} was binarized with another dictionary than {dictionary_path}")
        return sentences

    def get_raw_text_path(self, prefix: Path) -> Path:
        if (entry := self.entries.get(prefix.name)) is None or entry.text != "raw":
            raise UserError(f"{prefix}.bin has no stored raw text; pass text files with --testpref")
        return append_suffix(prefix, TEXT_SUFFIX)

    def read_original_lines(self, prefix: Path, line_count: int) -> tuple[list[str] | None, bool]:
        """Return the stored input lines of `prefix`, or None, and whether they are raw text rather than tokens."""
        entry = self.entries.get(prefix.name)
        if entry is None or entry.text is None:
            return None, False
        path = append_suffix(prefix, TEXT_SUFFIX)
        lines = read_stored_text(path)
        require_aligned(path, len(lines), append_suffix(prefix, ".idx"), line_count)
        return lines, entry.text == "raw"
