"""The content of adaptation.json: what a finished adaptation was trained on, and how it scored."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from fairseq.errors import UserError
from fairseq.results import SystemResult
from fairseq.utils.files import open_text_output
from fairseq.utils.pretrained_files import read_json
from fairseq.utils.serialization import Key, from_record, to_record

FORMAT_VERSION = 1
BEFORE, AFTER = "before", "after"  # the names of the systems


@dataclass(frozen=True)
class AdaptationRecord:
    run_id: Annotated[str, Key("run_id")]
    settings: Annotated[dict[str, Any], Key("settings")]  # everything that defines the run, except its data
    adapter_checksum: Annotated[str, Key("adapter_sha256")]
    corpus_names: Annotated[list[str], Key("corpus")]
    split_sizes: Annotated[dict[str, int], Key("pairs")]  # by split
    rejection_counts: Annotated[dict[str, int], Key("rejected")]  # by reason
    hyperparameters: Annotated[dict[str, Any], Key("hyperparameters")]  # the fields of `TrainingPlan`
    decay_start: Annotated[int, Key("decay_start")]
    adapter_update: Annotated[int, Key("adapter_update")]  # 0 if no validation beat the parent
    train_losses: Annotated[list[tuple[int, float]], Key("train_losses")]  # (update number, loss)
    valid_losses: Annotated[list[tuple[int, float]], Key("valid_losses")]
    sources: Annotated[list[str], Key("sources")]  # of the test set
    references: Annotated[list[str], Key("references")]
    systems: Annotated[dict[str, dict[str, Any]], Key("systems")]  # the fields of each `SystemResult`
    signatures: Annotated[list[str], Key("signatures")]  # sacrebleu's

    @property
    def before(self) -> SystemResult:
        return SystemResult(**self.systems[BEFORE])

    @property
    def after(self) -> SystemResult:
        return SystemResult(**self.systems[AFTER])

    @classmethod
    def load(cls, path: Path) -> Self:
        content = read_json(path)
        try:
            if content.pop("format_version") > FORMAT_VERSION:
                raise UserError(f"{path} needs a newer fairseq-adapters")
            return from_record(cls, content)
        except (KeyError, TypeError, AttributeError):
            raise UserError(f"{path} is damaged, or was not written by fairseq-adapt; move or delete it") from None

    def save(self, path: Path) -> None:
        with open_text_output(path) as stream:
            json.dump({"format_version": FORMAT_VERSION, **to_record(self)}, stream, indent=1, ensure_ascii=False)
