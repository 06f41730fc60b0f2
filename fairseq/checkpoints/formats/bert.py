"""Reading the config and the weights of a BERT in transformers' format."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from fairseq.checkpoints.formats.bert_names import REDUNDANT_NAMES, TIED_NAMES, TOKEN_TYPE_NAME, convert_tensor_name
from fairseq.checkpoints.formats.tensor_files import (
    compute_checksum,
    compute_sampled_digest,
    have_same_values,
    read_tensors,
    refuse_unused_tensors,
)
from fairseq.errors import UserError
from fairseq.tasks.pretrained import BertSpec
from fairseq.utils.pretrained_files import PretrainedFiles, read_json, require_positive_integers

_SIZE_SETTINGS = (
    "vocab_size hidden_size intermediate_size num_attention_heads num_hidden_layers max_position_embeddings".split()
)
_DEFAULT_SETTINGS = {"layer_norm_eps": 1e-12, "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
_REQUIRED_SETTINGS = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "tie_word_embeddings": True,
    "is_decoder": False,
}


def read_bert_spec(name: str) -> BertSpec:
    source = PretrainedFiles.locate(name)
    source.refuse_adapter_files()
    config = read_json(path := source.get_file("config.json"))
    for setting, value in _REQUIRED_SETTINGS.items():
        if config.get(setting, value) != value:
            raise UserError(f"{path}: {setting} is {config[setting]}, but only BERT's {value} is supported")
    require_positive_integers(config, _SIZE_SETTINGS, path)
    settings = {
        setting: config.get(setting, _DEFAULT_SETTINGS.get(setting))
        for setting in (*_SIZE_SETTINGS, *_DEFAULT_SETTINGS)
    }
    return BertSpec(source.name, source.revision, settings)


def load_bert_weights(
    spec: BertSpec, stack: nn.Module, parameters: dict[str, nn.Parameter], source: PretrainedFiles | None = None
) -> BertSpec:
    """Load `parameters` from `source`, or else from `spec.name`. Return `spec` with its fingerprint and checksum."""
    source = source or PretrainedFiles(spec.name, spec.revision)
    tensors = _read_bert_tensors(source)
    for name, parameter in parameters.items():
        if name not in tensors or tensors[name].shape != parameter.shape:
            if "head_" in name:
                raise UserError(f"{source.name} lacks a masked-LM head, which the target's BERT needs")
            raise UserError(f"{source.name} lacks a {list(parameter.shape)} tensor for {name}")
        parameter.data = tensors[name].to(torch.float32, copy=True)
    fingerprint = compute_sampled_digest(tensors, (name for name in tensors if name.startswith(("layers", "embed_"))))
    used_tensors = {name: tensors[name] for name in get_base_parameters(stack) if name in tensors}
    if spec.fingerprint is None:
        refuse_unused_tensors(_find_unused_tensors(tensors, used_tensors), source.name)
    checksum = compute_checksum(used_tensors)
    if spec.fingerprint not in (None, fingerprint) or spec.checksum not in (None, checksum):
        raise UserError(f"{source.name} does not have the weights of the {spec.name} that the model was trained on")
    return replace(spec, fingerprint=fingerprint, checksum=checksum)


def get_base_parameters(stack: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters of `stack` that do not belong to an adapter."""
    return {name: parameter for name, parameter in stack.named_parameters() if ".adapters." not in name}


def _read_bert_tensors(source: PretrainedFiles) -> dict[str, Tensor]:
    """Return the tensors of `source` under our names."""
    stored_tensors, _ = read_tensors(source)
    tensors = {convert_tensor_name(name): tensor for name, tensor in stored_tensors.items()}
    if TOKEN_TYPE_NAME in tensors and "embed_positions.weight" in tensors:
        # Every token has type 0, so that type's embedding is a constant that can be added to each position's.
        type_embedding = tensors[TOKEN_TYPE_NAME][0].float()
        tensors["embed_positions.weight"] = tensors["embed_positions.weight"].float() + type_embedding
    return tensors


def _find_unused_tensors(tensors: dict[str, Tensor], used_tensors: dict[str, Tensor]) -> set[str]:
    """Return the names in `tensors` that are neither in `used_tensors` nor redundant."""
    names = {name for name in tensors.keys() - used_tensors.keys() if not REDUNDANT_NAMES.fullmatch(name)}
    if "head_dense.weight" in used_tensors:
        for name, tied_name in TIED_NAMES.items():
            if name in tensors and not have_same_values(tensors[name], tensors[tied_name]):
                names.add(name)
    return names
