"""Averaging the weights of checkpoints."""

import logging
import re
from pathlib import Path

import torch
from torch import Tensor

from fairseq.checkpoints.checkpoint import Checkpoint, save_checkpoint
from fairseq.config.checkpoints import AveragingConfig
from fairseq.errors import UserError
from fairseq.results import AverageResult
from fairseq.utils.files import open_model_output
from fairseq.utils.overwrite import require_not_input

logger = logging.getLogger(__name__)


def write_average(config: AveragingConfig) -> AverageResult:
    paths = _select_checkpoints(config)
    if config.output is None:
        raise UserError("name the file to write with --output")
    require_not_input(config.output, paths)
    first, *others = checkpoints = [Checkpoint.load(path) for path in paths]
    if not first.content["model"]:
        raise UserError(f"{first.path} is a pretrained model; only checkpoints can be averaged")
    for other in others:
        if _get_compatibility_key(other) != _get_compatibility_key(first):
            raise UserError(f"{other.path} and {first.path} differ in their tensors or dictionaries")
    means: dict[tuple[int, ...], Tensor] = {}  # by the operands' addresses, so that shared tensors stay shared
    weights = {}
    for name, tensor in first.stored_weights.items():
        tensors = [checkpoint.stored_weights[name] for checkpoint in checkpoints]
        key = tuple(operand.data_ptr() for operand in tensors)
        if key not in means:
            # In float64 the mean of equal tensors is exact, so frozen weights remain bit-identical.
            total = sum((operand.double() for operand in tensors[1:]), tensor.double())
            means[key] = (total / len(tensors)).to(tensor.dtype)
        weights[name] = means[key]
    content = {key: value for key, value in first.content.items() if key != "last_optimizer_state"}
    with open_model_output(config.output) as temporary_path:
        save_checkpoint(content | {"model": weights}, temporary_path)
    logger.info(f"wrote the mean of {', '.join(map(str, paths))} to {config.output}")
    return AverageResult(config.output, tuple(paths))


def _get_compatibility_key(checkpoint: Checkpoint) -> tuple[dict[str, torch.Size], object]:
    shapes = {name: tensor.shape for name, tensor in checkpoint.content["model"].items()}
    parent_fingerprint = (checkpoint.metadata.get("published") or {}).get("fingerprint")
    return shapes, [parent_fingerprint, *(checkpoint.metadata.get(key) for key in ("dictionaries", "berts"))]


def _select_checkpoints(config: AveragingConfig) -> list[Path]:
    """Return the files of --inputs, or the latest or best checkpoints in its directory, latest or best first."""
    count_by_pattern = {
        r"checkpoint(\d+)\.pt": config.num_epoch_checkpoints,
        r"checkpoint_\d+_(\d+)\.pt": config.num_update_checkpoints,
        r"checkpoint\.best_.*_(-?\d+\.\d+)\.pt": config.num_best_checkpoints,
    }
    selectors = [(pattern, count) for pattern, count in count_by_pattern.items() if count]
    if not config.inputs or len(selectors) > 1 or (selectors and len(config.inputs) > 1):
        raise UserError("--inputs takes checkpoint files, or one directory with one of the --num-*-checkpoints flags")
    if not selectors:
        return list(config.inputs)
    pattern, count = selectors[0]
    directory, upper_bound = config.inputs[0], config.checkpoint_upper_bound
    candidates = []  # (epoch, update or score; path)
    for path in directory.iterdir():
        match = re.fullmatch(pattern, path.name)
        if match and (upper_bound is None or float(match[1]) <= upper_bound):
            candidates.append((float(match[1]), path))
    candidates.sort(reverse=True)
    if config.num_best_checkpoints and candidates and "bleu" not in candidates[0][1].name:
        candidates.reverse()  # the other metrics are losses
    if len(candidates) < count:
        raise UserError(f"{directory} has {len(candidates)} such checkpoints, not {count}")
    return [path for _, path in candidates[:count]]
