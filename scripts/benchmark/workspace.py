"""The --work directory, which caches the benchmark's data and trained model."""

import argparse
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

from examples.adapters.synthetic_corpus import write_corpus
from scripts.benchmark import jobs
from scripts.benchmark.commands import Toolkit
from scripts.benchmark.recipe import TRAINING_FLAGS

TASK_FLAGS = "--task multilingual_translation --lang-pairs de-en,fr-en"
_MODEL_FLAGS = "--arch multilingual_transformer_iwslt_de_en --share-decoders --share-decoder-input-output-embed"
PARENT_PATH, ADAPTED_PATH = "parent/checkpoint_last.pt", "adapted/checkpoint_last.pt"


class Workspace:
    """This process imports no large library, because a child process inherits its parent's peak memory."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.directory: Path = arguments.work.resolve()
        self.directory.mkdir(parents=True, exist_ok=True)
        self.toolkit = Toolkit(self.directory)
        self.upstream = Toolkit(self.directory, arguments.upstream.resolve()) if arguments.upstream else None
        machine = self.toolkit.run_job(jobs.describe_machine).parse_report()
        self.machine_description, self.core_count = machine["description"], machine["core_count"]
        self.has_ctranslate2 = bool(find_spec("ctranslate2"))
        self.has_transformers = bool(find_spec("transformers")) and not self.upstream
        self._test_line_count = arguments.sentences or 1000
        self.corpus_name = "Multi30k" if arguments.multi30k else f"synthetic text of {self._test_line_count} test lines"
        self.training_flags = f"{TASK_FLAGS} {_MODEL_FLAGS} {TRAINING_FLAGS} --max-tokens 4000 {arguments.train_flags}"

    def get_text_path(self, name: str) -> Path:
        """The path of a corpus file such as train.de-en.de. The synthetic corpus is written on first use."""
        if self.arguments.multi30k:
            return self.arguments.multi30k.resolve() / name.replace(".de-en", "")
        directory = self.directory / "synthetic-text"
        if not directory.exists():
            write_corpus(directory, 20 * (self.arguments.sentences or 1450), self._test_line_count)
        return directory / name

    def prepare_models(self) -> None:
        """Train the parent and adapted models once, because a model with random weights never generates EOS."""
        self._record_settings()
        if not (self.directory / "data-bin/manifest.json").exists():
            corpus = self.get_text_path("test.de").parent
            prefixes = " ".join(f"--{split}pref {quote_path(corpus / split)}" for split in ("train", "valid", "test"))
            self.toolkit.run("preprocess", f"--lang-pairs de-en,fr-en --vocab-size 8000 {prefixes}")
        overrides = "--max-tokens 1000 --warmup-updates 200 --dropout 0.1 --no-epoch-checkpoints"
        flags = f"data-bin {self.training_flags} {overrides}"
        self.toolkit.run("train", f"{flags} --max-update {self.arguments.model_updates} --save-dir parent")
        finetune_flags = f"--finetune --finetune-from-model {PARENT_PATH}"
        self.toolkit.run("train", f"{flags} {finetune_flags} --max-update 10 --save-dir adapted")

    def _record_settings(self) -> None:
        """Write settings.txt, or exit if the cached model was trained with other settings."""
        path = self.directory / "settings.txt"
        settings = f"{self.corpus_name}, {self.arguments.model_updates} updates, flags '{self.arguments.train_flags}'"
        if path.exists() and (saved_settings := path.read_text(encoding="utf-8")) != settings:
            sys.exit(f"{self.directory} has a model trained with other settings ({saved_settings}); change --work")
        path.write_text(settings, encoding="utf-8")


def quote_path(path: Path) -> str:
    return shlex.quote(str(path.resolve()))
