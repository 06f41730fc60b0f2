"""The Python API: one function for each command.

Each takes the command's flags as keywords, as in `train("data-bin", finetune=True, finetune_from_model="parent.pt")`,
and raises `UserError` for bad input. The commands pass a parsed config as the first argument instead.

A function with a `stream` parameter writes the command's output there as it is produced. The result then holds no
sentences, so that memory use does not grow with the input.

The functions import their implementations when called, because importing torch takes a second.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TextIO

from fairseq.config import command_table as commands
from fairseq.config.commands import (
    AverageCheckpointsConfig,
    CommandConfig,
    EvaluateConfig,
    ExportConfig,
    GenerateConfig,
    InfoConfig,
    InteractiveConfig,
    PreprocessConfig,
    ScoreConfig,
    TrainConfig,
    TranslateConfig,
    ValidateConfig,
)
from fairseq.config.invocation import Location, Locations, enter_command
from fairseq.errors import UserError
from fairseq.results import (
    AdapterFileInfo,
    AverageResult,
    EvaluateResult,
    ExportResult,
    GenerateResult,
    ModelInfo,
    PreprocessResult,
    ScoreResult,
    SentenceResult,
    TrainResult,
    TranslationResult,
    ValidateResult,
)
from fairseq.utils.text_files import require_text_lines


def preprocess(config: PreprocessConfig | None = None, /, **flags: Any) -> PreprocessResult:
    """Build a data-bin, as fairseq-preprocess does."""
    with enter_command(commands.PREPROCESS, config, flags) as config:
        from fairseq.preprocessing.preprocess import build_data_bin

        return build_data_bin(config)


def train(data: Locations | TrainConfig, **flags: Any) -> TrainResult:
    """Train a model or adapters, as fairseq-train does. A signal raises `TrainingInterrupted`, after saving."""
    with enter_command(commands.TRAIN, data, flags) as config:
        from fairseq.training.train import launch_training

        return launch_training(config)


def generate(data: Locations | GenerateConfig, *, stream: TextIO | None = None, **flags: Any) -> GenerateResult:
    """Translate and score a split of a data-bin, as fairseq-generate does."""
    with enter_command(commands.GENERATE, data, flags, stream) as config:
        from fairseq.evaluation.generate import generate_subset

        return generate_subset(config, stream)


def translate(
    lines: Iterable[str] | TranslateConfig | None = None, *, stream: TextIO | None = None, **flags: Any
) -> list[TranslationResult]:
    """Translate plain text, as fairseq-translate does: `lines`, or else the file that `input` names."""
    config, lines = _separate_lines(lines, flags)
    with enter_command(commands.TRANSLATE, config, flags, stream) as config:
        from fairseq.inference.stream_translation import translate_stream

        return translate_stream(config, lines, stream)


def interactive(
    lines: Iterable[str] | InteractiveConfig | None = None, *, stream: TextIO | None = None, **flags: Any
) -> list[SentenceResult]:
    """Like `translate`, but each line is one model input and gets scored hypotheses, as in fairseq-interactive."""
    config, lines = _separate_lines(lines, flags)
    with enter_command(commands.INTERACTIVE, config, flags, stream) as config:
        from fairseq.inference.stream_translation import search_stream

        return search_stream(config, lines, stream)


def score(config: ScoreConfig | None = None, /, **flags: Any) -> ScoreResult:
    """Score the file `sys` against the files `ref`, as fairseq-score does."""
    with enter_command(commands.SCORE, config, flags) as config:
        from fairseq.evaluation.file_scoring import score_files

        return score_files(config.files, config.scoring)


def validate(data: Locations | ValidateConfig, **flags: Any) -> ValidateResult:
    """Measure a checkpoint on validation sets, as fairseq-validate does."""
    with enter_command(commands.VALIDATE, data, flags) as config:
        from fairseq.training.validate import validate_checkpoint

        return validate_checkpoint(config)


def evaluate(
    data: Location | EvaluateConfig | None = None, *, stream: TextIO | None = None, **flags: Any
) -> EvaluateResult:
    """Compare systems on every direction, as fairseq-evaluate does."""
    with enter_command(commands.EVALUATE, data, flags, stream) as config:
        from fairseq.evaluation.evaluate import evaluate_systems

        return evaluate_systems(config, stream)


def info(path: Location | InfoConfig, **flags: Any) -> ModelInfo | AdapterFileInfo:
    """Describe a checkpoint or an adapter file, as `fairseq-adapters info` does."""
    with enter_command(commands.INFO, path, flags) as config:
        from fairseq.checkpoints.info import read_info

        return read_info(Path(config.checkpoint.path), config.model)


def export(path: Location | ExportConfig, **flags: Any) -> ExportResult:
    """Write adapters or a whole model to `output`, as `fairseq-adapters export` does."""
    with enter_command(commands.EXPORT, path, flags) as config:
        from fairseq.checkpoints.export import export_checkpoint

        return export_checkpoint(Path(config.checkpoint.path), config.model, config.selection)


def average_checkpoints(config: AverageCheckpointsConfig | None = None, /, **flags: Any) -> AverageResult:
    """Write the mean of the checkpoints `inputs` to `output`, as fairseq-average-checkpoints does."""
    with enter_command(commands.AVERAGE_CHECKPOINTS, config, flags) as config:
        from fairseq.checkpoints.average import write_average

        return write_average(config.averaging)


def _separate_lines[Config: CommandConfig](
    argument: Iterable[str] | Config | None, flags: Mapping[str, Any]
) -> tuple[Config | None, list[str] | None]:
    if isinstance(argument, str) or not isinstance(argument, Iterable | CommandConfig | None):
        raise UserError(f"lines must be a list of strings, not {argument!r:.60}; name a file with input=")
    if not isinstance(argument, Iterable):
        return argument, None
    if flags.get("input"):
        raise UserError("give either lines or input")
    return None, require_text_lines(argument)
