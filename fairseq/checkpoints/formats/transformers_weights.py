"""Converting the tensors of a seq2seq model in transformers' format. Each is used, redundant or rejected."""

import torch
from torch import Tensor

from fairseq.checkpoints.formats.tensor_files import compute_sampled_digest, have_same_values
from fairseq.checkpoints.formats.transformers_names import (
    MODEL_PREFIX,
    OUTPUT_BIAS_NAME,
    REDUNDANT_NAMES,
    SHARED_EMBEDDING_NAME,
    TIED_NAMES,
    to_our_name,
)
from fairseq.models.translation_model import TranslationModel
from fairseq.modules.embeddings import MarianPositions

_SINUSOID_TOLERANCE = 0.005  # bfloat16 rounds values near 1 by up to 0.002


def compute_fingerprint(stored_tensors: dict[str, Tensor]) -> int:
    """Return the value of `PretrainedSpec.fingerprint` for the tensors of a model's files."""
    layer_tensors = {
        name: tensor
        for name, tensor in _remove_model_prefix(stored_tensors).items()
        if ".layers." in name or ".block." in name
    }
    return compute_sampled_digest(layer_tensors, layer_tensors)


def convert_tensors(family: str, stored_tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `stored_tensors` under our names, with an entry for each tied name that the files omit."""
    tensors = _remove_model_prefix(stored_tensors)
    if present_names := [name for name in TIED_NAMES if name in tensors]:
        tensors = dict.fromkeys(TIED_NAMES, tensors[present_names[0]]) | tensors
    if (bias := tensors.pop(OUTPUT_BIAS_NAME, None)) is not None and bias.any():
        tensors[OUTPUT_BIAS_NAME] = bias.flatten()
    return {to_our_name(family, name): tensor for name, tensor in tensors.items()}


def find_unused_tensors(
    family: str, model: TranslationModel, stored_tensors: dict[str, Tensor], tensors: dict[str, Tensor]
) -> list[str]:
    """Return the names in `stored_tensors` whose values `model` does not have.

    `tensors` is the result of `convert_tensors`.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    assigned_tensors = {parameter: tensors[name] for name, parameter in model.named_parameters()}
    modules = dict(model.named_modules())
    stored_tensors = _remove_model_prefix(stored_tensors)

    def is_used(name: str) -> bool:
        if name == OUTPUT_BIAS_NAME:  # either assigned or all zeros
            return True
        our_name = to_our_name(family, name)
        if our_name in parameters:  # under a tied name, only an equal tensor is redundant
            return have_same_values(stored_tensors[name], assigned_tensors[parameters[our_name]])
        if isinstance(positions := modules.get(name.removesuffix(".weight")), MarianPositions):
            row_count = min(len(stored_tensors[name]), len(positions.table))
            actual, expected = stored_tensors[name][:row_count].float(), positions.table[:row_count]
            return actual.shape == expected.shape and torch.allclose(actual, expected, 0, _SINUSOID_TOLERANCE)
        # transformers does not read shared.weight either if each side has its own embeddings.
        return name == SHARED_EMBEDDING_NAME or bool(REDUNDANT_NAMES.fullmatch(name))

    return [name for name in stored_tensors if not is_used(name)]


def _remove_model_prefix(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(MODEL_PREFIX): tensor for name, tensor in tensors.items()}
