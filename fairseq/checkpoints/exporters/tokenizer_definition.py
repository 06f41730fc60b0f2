"""Converting the text pipeline and the dictionaries of a model trained here to the content of a tokenizer.json."""

import unicodedata
from base64 import b64encode
from dataclasses import dataclass
from typing import Any, Self

from fairseq.checkpoints.exporters.routed_model import BANNED_SCORE
from fairseq.errors import UserError
from fairseq.tasks.direction import Direction
from fairseq.text.dictionary import Dictionary
from fairseq.text.pipeline import TextPipeline, normalize_text
from fairseq.text.subword_tokenizers import BpeTokenizer, SentencePieceTokenizer, SubwordTokenizer
from fairseq.text.subwords import WORD_START

_WORD_END = "</w>"
_WHITESPACE = r"[\s\x1c-\x1f]+"  # what str.split() splits at


def convert_symbols(dictionary: Dictionary, pipeline: TextPipeline | None) -> list[str]:
    """Return the symbols as tokenizers spells them. Its BPE marks the ends of words, not their continuations."""
    if not (pipeline and isinstance(pipeline.subword_tokenizer, BpeTokenizer)):
        return dictionary.symbols
    separator = pipeline.bpe_separator
    symbols = [
        symbol.removesuffix(separator) if symbol.endswith(separator) else symbol + _WORD_END
        for symbol in dictionary.symbols
    ]
    for special_id in dictionary.specials:
        symbols[special_id] = dictionary.symbols[special_id]
    return symbols


@dataclass(frozen=True)
class Vocabulary:
    """One vocabulary for both sides: the target dictionary, and then any other subword that a source can contain."""

    symbols: list[str]
    source_ids: list[int]  # of each symbol in the source dictionary, or that of <unk>
    model: dict[str, Any]  # the subword model, as tokenizer.json stores it

    @classmethod
    def from_direction(cls, direction: Direction) -> Self:
        source_symbols, target_symbols = (
            convert_symbols(dictionary, direction.pipeline)
            for dictionary in (direction.source_dictionary, direction.target_dictionary)
        )
        tokenizer = (direction.pipeline or TextPipeline()).subword_tokenizer
        scores, model = _convert_subword_model(tokenizer, direction.pipeline)
        other_symbols = dict.fromkeys([*source_symbols, *scores]).keys() - target_symbols
        symbols = target_symbols + sorted(other_symbols)
        if model["type"] == "Unigram":
            # A symbol that the subword model lacks must lose to every segmentation without it.
            model["vocab"] = [(symbol, scores.get(symbol, BANNED_SCORE)) for symbol in symbols]
            model["unk_id"] = direction.target_dictionary.specials.unk
        else:
            model["vocab"] = {symbol: index for index, symbol in enumerate(symbols)}
            model["unk_token"] = symbols[direction.target_dictionary.specials.unk]
        source_ids = {symbol: index for index, symbol in enumerate(source_symbols)}
        unknown_id = direction.source_dictionary.specials.unk
        return cls(symbols, [source_ids.get(symbol, unknown_id) for symbol in symbols], model)


def create_tokenizer_definition(direction: Direction) -> dict[str, Any]:
    """The tokenizer adds the source's language tokens and </s>. It omits a Moses step, which tokenizers lacks."""
    pipeline, vocabulary = direction.pipeline or TextPipeline(), Vocabulary.from_direction(direction)
    normalizers = _list_pipeline_normalizers(pipeline, direction.lang_pair.source)
    pre_tokenizer: dict[str, Any] | None = {"type": "WhitespaceSplit"}
    decoder: dict[str, Any] | None = None
    if isinstance(pipeline.subword_tokenizer, SentencePieceTokenizer):
        normalizers += _list_sentencepiece_normalizers(pipeline.subword_tokenizer)
        strip_start = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
        decoders = [_create_replacement(WORD_START, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip_start]
        pre_tokenizer, decoder = None, {"type": "Sequence", "decoders": decoders}
    elif pipeline.has_subword_model:
        decoder = {"type": "BPEDecoder", "suffix": _WORD_END}

    framing, source_symbols = direction.framing, convert_symbols(direction.source_dictionary, pipeline)
    last_id = direction.source_dictionary.specials.eos if framing.source_last is None else framing.source_last
    prefix = [source_symbols[index] for index in (framing.source_first, framing.source_tag) if index is not None]
    suffix = [source_symbols[index] for index in (last_id, framing.source_end) if index is not None]
    special_ids = {*direction.target_dictionary.specials, *map(vocabulary.symbols.index, prefix + suffix)}
    special_ids |= {framing.decoder_start, *framing.prefix.tolist(), direction.search_specials.eos}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": vocabulary.symbols[index], **flags} for index in sorted(special_ids)],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": pre_tokenizer,
        "model": vocabulary.model,
        "post_processor": _create_template(prefix, suffix, vocabulary.symbols),
        "decoder": decoder,
    }


def _convert_subword_model(
    tokenizer: SubwordTokenizer, pipeline: TextPipeline | None
) -> tuple[dict[str, float], dict[str, Any]]:
    """Return the score of every subword that `tokenizer` can produce, and its model without a vocabulary."""
    if isinstance(tokenizer, SentencePieceTokenizer):
        return _convert_sentencepiece(tokenizer)
    if isinstance(tokenizer, BpeTokenizer):
        header, *lines = tokenizer.convert_codes().split("\n")
        if "0.2" not in header:
            raise UserError("tokenizers cannot apply BPE codes of version 0.1; export a .pt file instead")
        merges = [line.split(" ") for line in dict.fromkeys(lines)]
        subwords = [subword for merge in merges for subword in (*merge, "".join(merge))]
        return dict.fromkeys(subwords, 0.0), {"type": "BPE", "merges": merges, "end_of_word_suffix": _WORD_END}
    if pipeline and pipeline.has_subword_model:
        raise UserError(
            f"a model trained here with the subword format {pipeline.bpe} can be exported only as a .pt file"
        )
    return {}, {"type": "WordLevel"}


def _convert_sentencepiece(tokenizer: SentencePieceTokenizer) -> tuple[dict[str, float], dict[str, Any]]:
    proto = tokenizer.parse_model()
    trainer, piece_type = proto.trainer_spec, type(proto).SentencePiece
    is_user_defined = any(piece.type == piece_type.USER_DEFINED for piece in proto.pieces)
    if (
        trainer.model_type not in (trainer.UNIGRAM, trainer.BPE)
        or trainer.treat_whitespace_as_suffix
        or is_user_defined
    ):
        raise UserError(
            "tokenizers can apply only a unigram or BPE SentencePiece model, without user_defined_symbols or "
            "treat_whitespace_as_suffix; export a .pt file instead"
        )
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type in (piece_type.NORMAL, piece_type.BYTE)}
    if trainer.model_type == trainer.UNIGRAM:
        return scores, {"type": "Unigram", "byte_fallback": trainer.byte_fallback}
    # SentencePiece merges the two adjacent subwords whose concatenation has the highest score.
    merges = [
        (subword[:index], subword[index:])
        for subword in sorted(scores, key=scores.__getitem__, reverse=True)
        for index in range(1, len(subword))
        if subword[:index] in scores and subword[index:] in scores
    ]
    return scores, {"type": "BPE", "merges": merges, "byte_fallback": trainer.byte_fallback, "fuse_unk": True}


def _list_pipeline_normalizers(pipeline: TextPipeline, language: str) -> list[dict[str, Any]]:
    normalizers: list[dict[str, Any]] = []
    if pipeline.normalizes:
        normalizers += [_create_replacement("\ufeff", ""), {"type": "NFC"}]
        # The language's own character replacements, all of which are in the Basic Multilingual Plane.
        for character in filter(str.isprintable, map(chr, range(0x21, 0x10000))):
            if (replacement := normalize_text(character, language)) != unicodedata.normalize("NFC", character):
                normalizers.append(_create_replacement(character, replacement))
    normalizers += _list_whitespace_normalizers(_WHITESPACE)
    return [*normalizers, {"type": "Lowercase"}] if pipeline.lowercase else normalizers


def _list_sentencepiece_normalizers(tokenizer: SentencePieceTokenizer) -> list[dict[str, Any]]:
    spec, normalizers = tokenizer.parse_model().normalizer_spec, []
    if spec.precompiled_charsmap:
        normalizers.append(
            {"type": "Precompiled", "precompiled_charsmap": b64encode(spec.precompiled_charsmap).decode()}
        )
    if spec.remove_extra_whitespaces:
        normalizers += _list_whitespace_normalizers(" +")
    if spec.add_dummy_prefix:
        normalizers.append({"type": "Prepend", "prepend": " "})
    return [*normalizers, _create_replacement(" ", WORD_START)]


def _list_whitespace_normalizers(pattern: str) -> list[dict[str, Any]]:
    collapse = {"type": "Replace", "pattern": {"Regex": pattern}, "content": " "}
    return [collapse, {"type": "Strip", "strip_left": True, "strip_right": True}]


def _create_replacement(text: str, replacement: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": text}, "content": replacement}


def _create_template(prefix: list[str], suffix: list[str], symbols: list[str]) -> dict[str, Any]:
    def list_items(*sequence_ids: str) -> list[dict[str, Any]]:
        before, after = ([{"SpecialToken": {"id": token, "type_id": 0}} for token in part] for part in (prefix, suffix))
        return [*before, *({"Sequence": {"id": name, "type_id": 0}} for name in sequence_ids), *after]

    tokens = {token: {"id": token, "ids": [symbols.index(token)], "tokens": [token]} for token in prefix + suffix}
    return {
        "type": "TemplateProcessing",
        "single": list_items("A"),
        "pair": list_items("A", "B"),
        "special_tokens": tokens,
    }
