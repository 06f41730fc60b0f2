"""The Python API's results as the commands print them."""

from fairseq.errors import format_list
from fairseq.results import AdapterFileInfo, AdapterInfo, ModelInfo, ScoreResult

_MAX_LISTED_DIRECTIONS = 100  # their count grows with the square of the language count


def format_score(result: ScoreResult) -> str:
    sentence_lines = [f"{index} {sentence.summary}" for index, sentence in enumerate(result.sentence_scores)]
    return "\n".join([result.signature, *(sentence_lines or [result.summary])])


def format_info(info: ModelInfo | AdapterFileInfo) -> str:
    if isinstance(info, ModelInfo):
        unseen = info.unseen_directions
        unseen_text = format_list(unseen) if len(unseen) <= _MAX_LISTED_DIRECTIONS else f"{len(unseen):,}"
        lines = [
            f"model: {info.architecture}, for --task {info.task}, with {info.parameter_count:,} parameters",
            f"parent: {info.parent_fingerprint}",
            f"subwords: {info.subword_model or 'not recorded'}",
            f"from: {format_list(info.source_languages or ['any language'])}",
            f"into: {format_list(info.target_languages)}",
            f"trained directions: {format_list(info.trained_directions)}",
            f"unseen directions: {unseen_text}",
        ]
    else:
        lines = [f"parent: {info.parent_fingerprint}"]
        if info.trained_directions:  # those of a domain are not recorded
            lines.append(f"trained on: {format_list(info.trained_directions)}")
    lines.append("adapters:" if info.adapters else "adapters: none")
    return "\n".join([*lines, *map(_format_adapter, info.adapters)])


def _format_adapter(adapter: AdapterInfo) -> str:
    notes = [f"{adapter.kind} of {format_list(adapter.members)}" if adapter.members else adapter.kind]
    if adapter.has_vocabulary:
        notes.append("added, with its own vocabulary")
    notes += [f"type {type_name}" for type_name in adapter.plugin_types]
    notes += [f"LoRA alpha {alpha:g}" for alpha in adapter.lora_alphas]
    notes.append(f"{adapter.parameter_count:,} parameters")
    notes += [f"{side} layers {format_list(layers)}" for side, layers in adapter.layers.items()]
    if adapter.base_adapters:
        notes.append(
            f"trained over {'earlier weights of ' if adapter.is_outdated else ''}{format_list(adapter.base_adapters)}"
        )
    return f"  {adapter.name}: {'; '.join(notes)}"
