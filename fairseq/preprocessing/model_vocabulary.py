"""Loading a trained model's text pipeline and dictionaries for preprocessing, and extending them to new languages."""

from pathlib import Path

from fairseq.checkpoints.checkpoint import Checkpoint
from fairseq.checkpoints.task_schema import read_task
from fairseq.config.checkpoint_paths import locate_checkpoint
from fairseq.config.lang_pair import SIDES, LangPair
from fairseq.config.model import ModelConfig
from fairseq.config.preprocessing import ModelVocabularyConfig, VocabularyConfig
from fairseq.config.presets import T5
from fairseq.data.data_bin import DataBin
from fairseq.errors import UserError, format_list
from fairseq.preprocessing.learn_subwords import learn_language_vocabulary
from fairseq.preprocessing.raw_files import TextFile
from fairseq.preprocessing.vocabularies import find_dependent_file, group_training_paths
from fairseq.tasks.task import Task
from fairseq.text.dictionary import Dictionary
from fairseq.text.language_codes import find_matching_codes, find_model_code
from fairseq.text.pipeline import TextPipeline

_DEFAULT_VOCABULARY_SIZE = 4000


def load_model_task(config: ModelVocabularyConfig) -> Task:
    return read_task(Checkpoint.load(Path(locate_checkpoint(str(config.pretrained)))), ModelConfig.from_values({}))


def resolve_model_pair(task: Task, pair: LangPair, new_languages: tuple[str, ...]) -> LangPair:
    """Return `pair` in the model's codes, as `eng_Latn` for `en-US`, unless both sides would get the same code."""
    known_codes = [*task.list_all_languages(), *new_languages]
    source, target = (_resolve_code(code, known_codes) for code in pair.languages)
    return pair if source == target else LangPair(source, target)


def _resolve_code(code: str, known_codes: list[str]) -> str:
    """A region that the model does not distinguish is ignored. An unknown `code` is returned, to be reported later."""
    if model_code := find_model_code(code, known_codes):
        return model_code
    if len(matches := find_matching_codes(code, known_codes)) > 1:
        raise UserError(f"{code} could be any of the model's {format_list(matches)}; choose one with -s or -t")
    return code


def load_model_vocabularies(
    task: Task,
    config: ModelVocabularyConfig,
    vocabulary_config: VocabularyConfig,
    files: list[TextFile],
    data_bin: DataBin,
    retained_files: list[str],
) -> tuple[TextPipeline, dict[str, Dictionary]]:
    if not (pipeline := task.pipeline) or not pipeline.has_subword_model:
        raise UserError(
            f"{config.pretrained} contains no subword model: add one, and its dictionaries, with "
            f"`fairseq-adapters export {config.pretrained} --data DIR --sentencepiece-model FILE -o FILE`"
        )
    model_languages, sides_by_language = task.list_all_languages(), _group_sides_by_language(files)
    for language in config.new_langs:
        if not pipeline.supports_new_languages or task.architecture.arch == T5:
            raise UserError("--new-langs does not go with BERTs, BART, Marian or T5")
        if language in model_languages:
            raise UserError(f"--new-langs {language} is known to the model")
        if language not in sides_by_language:
            raise UserError(f"--new-langs {language} is in none of the pairs")
    if data_bin.pipeline:
        for language, model in data_bin.pipeline.language_models.items():
            if language not in model_languages and find_dependent_file(language, retained_files):
                pipeline = pipeline.with_language_model(language, model)
    dictionaries, training_paths = {}, group_training_paths(files)
    for language, sides in sides_by_language.items():
        if language in pipeline.language_models and language not in model_languages:
            dictionaries[language] = data_bin.load_dictionary(language)
        elif language not in config.new_langs:
            dictionaries[language] = _get_dictionary(task, language, sides)
        elif language in training_paths:
            size = vocabulary_config.with_defaults({"vocab_size": _DEFAULT_VOCABULARY_SIZE}).vocab_size
            model, dictionaries[language] = learn_language_vocabulary(
                pipeline, language, training_paths[language], size
            )
            pipeline = pipeline.with_language_model(language, model)
        else:
            raise UserError(f"there is no text to learn the subwords of {language} from: give --trainpref")
    return pipeline, dictionaries


def _group_sides_by_language(files: list[TextFile]) -> dict[str, set[str]]:
    """Map each language to the model sides (encoder, decoder) for which `files` use it."""
    sides: dict[str, set[str]] = {}
    for file in files:
        sides.setdefault(file.language, set()).add(SIDES[file.language != file.pair.source])
    return sides


def _get_dictionary(task: Task, language: str, required_sides: set[str]) -> Dictionary:
    """Accept a language that `task` has only on the other side, since training may add adapters for this side."""
    sides = [side for side in SIDES if language in task.list_languages(side)]
    if not sides:
        for side in required_sides:
            _require_language(task, side, language)
    dictionaries = [task.dictionaries[task.get_embedding_key(side, language)] for side in sides or required_sides]
    smallest, *others = sorted(dictionaries, key=len)
    if not all(other.extends(smallest) for other in others):
        raise UserError(f"the encoder and decoder have different dictionaries for {language}, but a data-bin has one")
    return smallest


def _require_language(task: Task, side: str, language: str) -> None:
    try:
        task.require_language(side, language)
    except UserError as error:
        if task.pipeline and task.pipeline.supports_new_languages:
            raise UserError(
                f"{error}. To add a language that it lacks, use fairseq-preprocess --new-langs {language}"
            ) from None
        raise
