"""Reading a pretrained tokenizer's settings, and rejecting unsupported ones."""

from typing import Any

from fairseq.errors import UserError, format_list
from fairseq.utils.pretrained_files import PretrainedFiles, read_json

# By model_type, without the suffix Fast.
TOKENIZER_CLASSES = {
    "m2m_100": ("M2M100Tokenizer", "NllbTokenizer"),
    "mbart": ("MBart50Tokenizer",),
    "bart": ("BartTokenizer", "RobertaTokenizer"),
    "marian": ("MarianTokenizer",),
    "t5": ("T5Tokenizer",),
    "mt5": ("T5Tokenizer", "MT5Tokenizer"),
    "bert": ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer"),
}
# These only run tokenizer.json, whose post-processor must add the same special tokens as the model_type's class.
_GENERIC_CLASSES = "PreTrainedTokenizer", "TokenizersBackend"
_TEMPLATES = {"bart": ["<s>", "A", "</s>"], **{name: ["A", "</s>"] for name in ("marian", "t5", "mt5")}}
# Settings that change the ids, with their supported values.
_REQUIRED_SETTINGS: dict[str, Any] = {"auto_map": None, "sp_model_kwargs": None, "never_split": None}
_REQUIRED_BERT_SETTINGS = _REQUIRED_SETTINGS | {"do_basic_tokenize": True}
_REQUIRED_SUBWORD_SETTINGS = _REQUIRED_SETTINGS | {"do_lower_case": None}


def read_tokenizer_settings(source: PretrainedFiles, config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that are not null or empty. `config` is the content of config.json."""
    paths = filter(None, map(source.find_file, ("special_tokens_map.json", "tokenizer_config.json")))
    settings = {name: value for path in paths for name, value in read_json(path).items() if value or value is False}
    model_type = config.get("model_type", "bert")
    _require_supported_class(source, settings.get("tokenizer_class") or config.get("tokenizer_class"), model_type)
    for name, expected in (_REQUIRED_BERT_SETTINGS if model_type == "bert" else _REQUIRED_SUBWORD_SETTINGS).items():
        if bool(settings.get(name, expected)) != bool(expected):
            raise UserError(f"{source.name}: the tokenizer's setting {name}={settings[name]!r:.100} is not supported")
    return settings


def _require_supported_class(source: PretrainedFiles, class_name: str | None, model_type: str) -> None:
    base_name, supported_names = str(class_name).removesuffix("Fast"), TOKENIZER_CLASSES.get(model_type, ())
    if class_name is None or base_name in supported_names:
        return
    if base_name in _GENERIC_CLASSES and model_type in _TEMPLATES:
        post_processor = read_json(source.get_file("tokenizer.json")).get("post_processor") or {}
        if _get_template(post_processor) == _TEMPLATES[model_type]:
            return
    raise UserError(
        f"{source.name}: tokenizer_class {class_name} is not supported; "
        f"a {model_type} model needs {format_list(supported_names)}"
    )


def _get_template(post_processor: dict[str, Any]) -> list[str]:
    """Return the special tokens that `post_processor` puts around the sentence `A`, with the sentence."""
    if post_processor.get("type") == "RobertaProcessing":
        return [post_processor["cls"][0], "A", post_processor["sep"][0]]
    if post_processor.get("type") == "Sequence":
        return next(filter(None, map(_get_template, post_processor["processors"])), [])
    return [part["id"] for item in post_processor.get("single", []) for part in item.values()]
