"""The BERTs in a task's model: locating them, and loading their weights."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from fairseq.checkpoints.checkpoint import Checkpoint
from fairseq.checkpoints.formats.bert import get_base_parameters, load_bert_weights, read_bert_spec
from fairseq.config.flags import format_flag, raise_problems
from fairseq.config.model import LENGTH_CLASS_COUNT, BertNamesConfig, ModelConfig
from fairseq.errors import UserError
from fairseq.models.translation_model import TranslationModel
from fairseq.tasks.task import Task
from fairseq.text import word_pieces
from fairseq.text.pipeline import TextPipeline
from fairseq.text.word_pieces import WordPieceTokenizer
from fairseq.utils.pretrained_files import PretrainedFiles

_FLAG_BY_SIDE = {"encoder": "bert_model_name", "decoder": "decoder_bert_model_name"}
# The setting in a BERT's config.json for each size flag. The decoder's other size flags are for its adapters.
_SETTING_BY_FLAG = {
    "encoder_layers": "num_hidden_layers",
    "encoder_embed_dim": "hidden_size",
    "encoder_ffn_embed_dim": "intermediate_size",
    "encoder_attention_heads": "num_attention_heads",
    "decoder_layers": "num_hidden_layers",
    "decoder_embed_dim": "hidden_size",
}


def attach_berts(task: Task, config: ModelConfig) -> Task:
    """Return a new task with the BERTs that its architecture needs, and with their length limits."""
    architecture, berts = task.architecture, {}
    for side in architecture.bert_sides:
        limit_name = "max_source_positions" if side == "encoder" else "max_target_positions"
        if not (name := getattr(config.bert_names, _FLAG_BY_SIDE[side])):
            raise UserError(
                f"--arch {architecture.arch} needs {format_flag(_FLAG_BY_SIDE[side])}, a hub name or a directory"
            )
        berts[side] = read_bert_spec(name)
        position_count, limit = berts[side].config["max_position_embeddings"], getattr(architecture, limit_name)
        if limit_name in config.architecture.explicit_names and limit > position_count:
            raise UserError(f"{format_flag(limit_name)} is {limit}, but {name} has {position_count} positions")
        architecture = replace(architecture, **{limit_name: min(position_count, LENGTH_CLASS_COUNT - 1, limit)})
    task = replace(task, architecture=architecture, berts=berts)
    raise_problems(list(_find_ineffective_flags(task, config.architecture.get_explicit_values())))
    return task


def _find_ineffective_flags(task: Task, explicit_values: Mapping[str, Any]) -> Iterator[str]:
    """Yield a message for each flag that would change a BERT, or a BERT decoder that the model lacks."""
    for name, setting in _SETTING_BY_FLAG.items():
        bert = task.berts.get(name.partition("_")[0])
        if bert and name in explicit_values and explicit_values[name] != bert.config[setting]:
            yield f"{format_flag(name)} is {explicit_values[name]}, but its BERT has {bert.config[setting]}; remove it"
    if task.berts:
        decoder_name = "no_token_positional_embeddings" if "decoder" in task.berts else "dec_top_layer_adapter"
        for name in (decoder_name, "encoder_normalize_before"):
            if name in explicit_values:
                yield f"{format_flag(name)} has no effect with --arch {task.architecture.arch}; remove the flag"


def initialize_berts(task: Task, model: TranslationModel, loads_weights: bool) -> Task:
    """Load a new model's BERTs, whose vocabularies the data must use. Return `task` with their tokenizers."""
    pair, tokenizers, berts = task.pairs[0], [], dict(task.berts)
    for (side, bert), language in zip(task.berts.items(), pair.languages, strict=False):
        tokenizers.append(WordPieceTokenizer.from_pretrained(PretrainedFiles(bert.name, bert.revision)))
        if task.dictionaries[task.get_embedding_key(side, language)].symbols != tokenizers[-1].symbols:
            raise UserError(
                f"dict.{language}.txt is not the vocabulary of {bert.name}: "
                "run fairseq-preprocess with the same --bert-model-name and --decoder-bert-model-name"
            )
        if loads_weights:
            parameters = get_base_parameters(getattr(model, side))
            berts[side] = load_bert_weights(bert, getattr(model, side), parameters)
            if bert.revision:
                model.external_parameters.update(parameters.values())
    if not task.pipeline and len(tokenizers) == 2:
        task = replace(
            task, pipeline=TextPipeline.from_word_pieces(word_pieces.assign_tokenizers(pair.languages, *tokenizers))
        )
    return replace(task, berts=berts)


def load_external_bert_weights(
    task: Task, model: TranslationModel, checkpoint: Checkpoint, bert_names: BertNamesConfig
) -> Task:
    """Load the BERT weights that `checkpoint` omits: from the hub, or from a copy that `bert_names` names."""
    berts = dict(task.berts)
    for side, bert in task.berts.items():
        parameters = get_base_parameters(getattr(model, side)).items()
        missing_parameters = {
            name: parameter for name, parameter in parameters if f"{side}.{name}" not in checkpoint.weights
        }
        requested_name = getattr(bert_names, _FLAG_BY_SIDE[side])
        is_recorded_source = requested_name is None or bert.has_name(requested_name)
        if missing_parameters and bert.revision:
            source = None if is_recorded_source else PretrainedFiles.locate(requested_name)
            berts[side] = load_bert_weights(bert, getattr(model, side), missing_parameters, source)
            model.external_parameters.update(missing_parameters.values())
        elif not is_recorded_source:
            raise UserError(
                f"{format_flag(_FLAG_BY_SIDE[side])} is {requested_name}, but {checkpoint.path} "
                f"stores all weights of its BERT, {bert.name}; omit the flag"
            )
    return replace(task, berts=berts)
