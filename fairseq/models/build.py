"""Assembling a model: which languages share which embeddings, encoders and decoders."""

from collections.abc import Mapping, Sequence
from functools import cache

from fairseq.config.lang_pair import LangPair
from fairseq.config.model import ArchitectureConfig, DropoutConfig
from fairseq.data.routed_pair import RoutedPair
from fairseq.errors import UserError
from fairseq.models.bert import BertConfig, BertDecoder, build_bert_encoder
from fairseq.models.encoder_decoder_model import EncoderDecoderModel
from fairseq.models.mask_predict_model import MaskPredictModel
from fairseq.models.multilingual_transformer import MultilingualTransformerModel
from fairseq.models.stacks import StackShape, TransformerDecoder, TransformerEncoder
from fairseq.models.translation_model import TranslationModel
from fairseq.modules.embeddings import Embedding
from fairseq.text.dictionary import Dictionary

# An embedding table, by the side ("encoder" or "decoder") and the language that first uses it.
EmbeddingKey = tuple[str, str]


def get_embedding_key(
    architecture: ArchitectureConfig, pairs: Sequence[LangPair], side: str, language: str
) -> EmbeddingKey:
    if architecture.has_one_embedding:
        return "encoder", pairs[0].source
    if not architecture.is_multilingual or getattr(architecture, f"share_{side}_embeddings"):
        return side, pairs[0].source if side == "encoder" else pairs[0].target
    return side, language


def build_model(
    architecture: ArchitectureConfig,
    dropout: DropoutConfig,
    pairs: Sequence[LangPair],
    vocab_sizes: Mapping[EmbeddingKey, int],
) -> TranslationModel:
    """An embedding table that is missing from `vocab_sizes` has no rows until a checkpoint is loaded."""

    @cache
    def get_embedding(key: EmbeddingKey) -> Embedding:
        side, _ = key
        return Embedding(vocab_sizes.get(key, 0), getattr(architecture, f"{side}_embed_dim"))

    @cache
    def get_encoder(language: str) -> TransformerEncoder:
        return TransformerEncoder(
            StackShape.from_architecture("encoder", architecture, dropout),
            get_embedding(get_embedding_key(architecture, pairs, "encoder", language)),
        )

    @cache
    def get_decoder(language: str) -> TransformerDecoder:
        return TransformerDecoder(
            architecture,
            dropout,
            get_embedding(get_embedding_key(architecture, pairs, "decoder", language)),
            architecture.encoder_embed_dim,
        )

    def build_pair_model(pair: LangPair) -> EncoderDecoderModel:
        source = (pairs[0] if architecture.share_encoders else pair).source
        target = (pairs[0] if architecture.share_decoders else pair).target
        return EncoderDecoderModel(architecture, get_encoder(source), get_decoder(target))

    if architecture.is_multilingual:
        return MultilingualTransformerModel(architecture, {pair: build_pair_model(pair) for pair in pairs})
    return build_pair_model(pairs[0])


def build_single_pair_model(
    architecture: ArchitectureConfig,
    dropout: DropoutConfig,
    pair: LangPair,
    dictionaries: Sequence[Dictionary],
    bert_configs: Mapping[str, BertConfig],
) -> TranslationModel:
    """Build a mask-predict model, or a model with the BERTs of `bert_configs`, whose keys are the sides."""
    if bert_configs and architecture.share_all_embeddings:
        raise UserError("--share-all-embeddings does not go with a BERT, which has separate embeddings")
    vocab_sizes = {
        get_embedding_key(architecture, [pair], side, language): len(dictionary)
        for side, language, dictionary in zip(("encoder", "decoder"), pair.languages, dictionaries, strict=True)
    }
    if not bert_configs:
        transformer = build_model(architecture, dropout, [pair], vocab_sizes)
        lang_pair = RoutedPair.from_languages(*pair.languages)
        return MaskPredictModel(
            architecture, transformer.get_encoder(lang_pair), transformer.get_decoder(lang_pair), *dictionaries
        )
    encoder = build_bert_encoder(bert_configs["encoder"], architecture, dropout, pair.source)
    if "decoder" in bert_configs:
        decoder = BertDecoder(bert_configs["decoder"], architecture, dropout, encoder.shape.width, pair.target)
        return MaskPredictModel(architecture, encoder, decoder, *dictionaries)
    embedding = Embedding(len(dictionaries[1]), architecture.decoder_embed_dim)
    return EncoderDecoderModel(
        architecture, encoder, TransformerDecoder(architecture, dropout, embedding, encoder.shape.width)
    )
