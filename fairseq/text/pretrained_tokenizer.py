"""Converting a pretrained translation model's tokenizer files to a text pipeline and dictionaries."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, filterfalse
from typing import Any

from fairseq.errors import UserError
from fairseq.text import byte_level
from fairseq.text.added_tokens import AddedToken, get_special_tokens, read_added_tokens
from fairseq.text.dictionary import SPECIAL_SYMBOLS, Dictionary
from fairseq.text.json_tokenizer import serialize_definition
from fairseq.text.pipeline import TARGET_SIDE, TextPipeline
from fairseq.text.subword_tokenizers import SentencePieceTokenizer
from fairseq.text.subwords import BYTE_LEVEL_JSON, SENTENCEPIECE, WORD_START, WORD_START_JSON
from fairseq.utils.pretrained_files import PretrainedFiles, read_json

# In the order of their ids, which follow those of the subwords.
_M2M_100_LANGUAGES = """
    af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi hr ht hu hy
    id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps pt ro ru
    sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu
""".split()


def read_pretrained_tokenizer(
    source: PretrainedFiles, settings: dict[str, Any], row_counts: Sequence[int], is_t5: bool = False
) -> tuple[TextPipeline, list[Dictionary]]:
    """Return the pipeline and the source and target dictionaries, whose sizes are `row_counts`."""
    is_marian = source.find_file("source.spm") is not None
    json_path = None if is_marian else source.find_file("tokenizer.json")
    definition = read_json(json_path) if json_path else None
    added_tokens = read_added_tokens(source, settings, definition)
    added_ids = {token.content: token.id for token in added_tokens}
    if is_marian:
        target_model = source.get_file("target.spm").read_bytes()
        pipeline = _read_sentencepiece_model(source, "source.spm").with_language_model(TARGET_SIDE, target_model)
        names = "vocab.json", "target_vocab.json" if settings.get("separate_vocabs") else "vocab.json"
        vocabularies = [read_json(source.get_file(name)) for name in names]
    else:
        if definition is None and (json_path := source.find_file("merges.txt")):  # BART
            definition = byte_level.read_definition(source.get_file("vocab.json"), json_path)
            definition["pre_tokenizer"]["add_prefix_space"] = settings.get("add_prefix_space", False)
        if is_t5:
            pipeline, ids = _read_t5_vocabulary(source, definition, json_path)
        elif definition is None:
            pipeline, ids = _read_sentencepiece_vocabulary(source, settings, added_ids)
        else:
            pipeline, ids = _parse_definition(definition, json_path)
        vocabularies = [ids, ids]
    dictionaries = [
        _create_dictionary(added_ids | ids, row_count, source.name)
        for ids, row_count in zip(vocabularies, row_counts, strict=True)
    ]
    text_tokens = _select_text_tokens(added_tokens, dictionaries, source.name)
    in_definition = {token["content"] for token in (definition or {}).get("added_tokens") or [] if not token["special"]}
    return replace(pipeline, added_tokens=[token for token in text_tokens if token not in in_definition]), dictionaries


def _select_text_tokens(tokens: Sequence[AddedToken], dictionaries: Sequence[Dictionary], name: str) -> list[str]:
    """Return the added tokens to match in text. A special token may have no embedding row, and is then skipped."""
    selected = []
    for token in (token for token in tokens if token.occurs_in_text):
        if all(token.content in dictionary.ids for dictionary in dictionaries):
            selected.append(token.content)
        elif not token.is_special:
            raise UserError(
                f"{name}: the added token {token.content} (id {token.id}) has no embedding row; "
                "call resize_token_embeddings() before saving the model"
            )
    return selected


def _read_sentencepiece_vocabulary(
    source: PretrainedFiles, settings: dict[str, Any], added_ids: dict[str, int]
) -> tuple[TextPipeline, dict[str, int]]:
    pipeline, tokens = _read_sentencepiece_model(source, "sentencepiece.bpe.model"), get_special_tokens(settings)
    if path := source.find_file("vocab.json"):  # M2M-100
        ids = read_json(path)
        if settings.get("language_codes", "m2m100") == "m2m100":  # its files may omit the language tokens
            tokens = [*(f"__{code}__" for code in _M2M_100_LANGUAGES), *tokens]
    else:  # NLLB and mBART have fairseq's four special symbols instead of SentencePiece's three
        subwords = [*SPECIAL_SYMBOLS, *SentencePieceTokenizer(pipeline.subword_model).list_subwords()[3:]]
        ids = {subword: index for index, subword in enumerate(subwords)}
    unlisted_tokens = [token for token in dict.fromkeys(tokens) if token not in ids and token not in added_ids]
    ids |= added_ids
    free_ids = filterfalse(set(ids.values()).__contains__, count())
    return pipeline, ids | dict(zip(unlisted_tokens, free_ids, strict=False))


def _read_t5_vocabulary(
    source: PretrainedFiles, definition: dict[str, Any] | None, json_path: object
) -> tuple[TextPipeline, dict[str, int]]:
    if definition is None:
        pipeline = _read_sentencepiece_model(source, "spiece.model")
        subwords = SentencePieceTokenizer(pipeline.subword_model).list_subwords()
        ids = {subword: index for index, subword in enumerate(subwords)}
    else:
        # transformers splits words this way whatever the file says, and old files omit the model's type.
        word_start = {"type": "Metaspace", "replacement": WORD_START, "prepend_scheme": "always", "split": True}
        pre_tokenizer = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, word_start]}
        model = {"type": "Unigram"} | definition.get("model", {})
        pipeline, ids = _parse_definition(
            definition | {"model": model, "pre_tokenizer": pre_tokenizer, "decoder": None}, json_path
        )
    if "<pad>" not in ids and "<s>" in ids:  # MADLAD-400 pads with <s>
        ids["<pad>"] = ids.pop("<s>")
    return pipeline, ids


def _read_sentencepiece_model(source: PretrainedFiles, name: str) -> TextPipeline:
    path = source.get_file(name, "tokenizer.json")
    try:
        SentencePieceTokenizer(model := path.read_bytes()).validate_model()
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return TextPipeline(bpe=SENTENCEPIECE, subword_model=model)


def _parse_definition(content: dict[str, Any], path: object) -> tuple[TextPipeline, dict[str, int]]:
    if not (vocabulary := content.get("model", {}).get("vocab")):
        raise UserError(f"{path} contains no vocabulary")
    ids = (
        vocabulary
        if isinstance(vocabulary, dict)
        else {subword: index for index, (subword, _) in enumerate(vocabulary)}
    )
    added_tokens = content.get("added_tokens") or []
    if isinstance(vocabulary, list):
        # A unigram model would match special tokens in text. A trailing space prevents that.
        specials = {token["content"] for token in added_tokens if token["special"]}
        content["model"]["vocab"] = [
            (f"{subword} " if subword in specials else subword, score) for subword, score in vocabulary
        ]
    non_special = [token for token in added_tokens if not token["special"]]
    definition = content | {"added_tokens": non_special, "post_processor": None, "truncation": None, "padding": None}
    # tokenizers 1.x stores this setting in the model, and earlier releases in the pre-tokenizer.
    is_byte_level = content["model"].get("byte_level") or "ByteLevel" in str(content.get("pre_tokenizer"))
    bpe = BYTE_LEVEL_JSON if is_byte_level else WORD_START_JSON
    pipeline = TextPipeline(bpe=bpe, subword_model=serialize_definition(definition))
    return pipeline, ids | {token["content"]: token["id"] for token in added_tokens}


def _create_dictionary(ids: dict[str, int], row_count: int, name: str) -> Dictionary:
    """Create one symbol per embedding row. `row_count` may be larger or smaller than the tokenizer's vocabulary."""
    # Tokenization never yields a symbol with whitespace, and a dictionary file cannot store one.
    symbols_by_id = {row: symbol for symbol, row in ids.items() if re.fullmatch(r"[^\s\0]+", symbol)}
    symbols = [symbols_by_id.get(row) or f"madeupword{row}" for row in range(row_count)]
    for symbol in SPECIAL_SYMBOLS[1:]:
        if not 0 <= ids.get(symbol, -1) < row_count:
            raise UserError(
                f"the tokenizer of {name} does not match its model: {symbol} is not among its {row_count:,} symbols"
            )
    return Dictionary(symbols)
