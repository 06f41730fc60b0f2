"""Loading a pretrained model's weights, which checkpoints reference and do not store, and verifying them."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fairseq.checkpoints.formats.tensor_files import compute_checksum, read_tensors, refuse_unused_tensors
from fairseq.checkpoints.formats.transformers_weights import compute_fingerprint, convert_tensors, find_unused_tensors
from fairseq.checkpoints.weights import create_output_bias
from fairseq.errors import UserError
from fairseq.models.translation_model import TranslationModel, parse_adapter_name
from fairseq.ops.pages import mark_mapped
from fairseq.tasks.pretrained import PretrainedSpec
from fairseq.utils.pretrained_files import PretrainedFiles


def load_external_weights(
    model: TranslationModel, spec: PretrainedSpec, copy_name: str | None, records_checksum: bool
) -> PretrainedSpec:
    """Map `model`'s weights from `spec.name` or from the copy `copy_name`, and verify them against `spec`.

    Returns `spec` with their fingerprint and, with `records_checksum`, their checksum.
    """
    is_copy = copy_name and copy_name != spec.name
    source = PretrainedFiles.locate(str(copy_name)) if is_copy else PretrainedFiles(spec.name, spec.revision)
    if not source.revision and not Path(source.name).is_dir():
        raise UserError(f"the parent's weights are in {spec.name}, which does not exist; name a copy with --pretrained")
    mismatch_error = UserError(
        f"{source.name} does not have the weights of the {spec.name} that the model was trained on"
    )
    stored_tensors, are_mapped = read_tensors(source)
    fingerprint = compute_fingerprint(stored_tensors)
    if spec.fingerprint not in (None, fingerprint):
        raise mismatch_error
    tensors = convert_tensors(family := model.architecture.arch, stored_tensors)
    _assign_parameters(model, tensors, are_mapped, source.name)
    # A checkpoint that has no checksum may have been trained on a parent with unused tensors, and must still load.
    if spec.fingerprint is None or spec.checksum is not None:
        refuse_unused_tensors(find_unused_tensors(family, model, stored_tensors, tensors), source.name)
    if records_checksum or spec.checksum is not None:
        checksum = compute_checksum(dict(model.named_parameters()))
        if spec.checksum not in (None, checksum):
            raise mismatch_error
        spec = replace(spec, checksum=checksum)
    return replace(spec, fingerprint=fingerprint)


def has_pretrained_weights(model: TranslationModel, spec: PretrainedSpec) -> bool:
    """Return whether the non-adapter weights of `model` are those of `spec`, and were not trained further."""
    weights: dict[str, Tensor] = {
        key: tensor for key, tensor in model.named_parameters() if not parse_adapter_name(key)
    }
    return model.external_parameters.issuperset(weights.values()) or spec.checksum == compute_checksum(weights)


def _assign_parameters(model: TranslationModel, tensors: dict[str, Tensor], are_mapped: bool, model_name: str) -> None:
    create_output_bias(model, tensors)
    for name, parameter in model.named_parameters():
        if name not in tensors or tensors[name].shape != parameter.shape or not tensors[name].is_floating_point():
            raise UserError(f"{model_name} lacks a {list(parameter.shape)} tensor for {name}")
        parameter.data = tensors[name].float().contiguous()
        if are_mapped and tensors[name].dtype == torch.float32 and tensors[name].is_contiguous():
            mark_mapped(parameter)
        model.external_parameters.add(parameter)
