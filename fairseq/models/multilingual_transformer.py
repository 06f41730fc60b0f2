"""An encoder for each source language and a decoder for each target language, some of them shared."""

from collections.abc import Mapping

from fairseq.config.lang_pair import LangPair
from fairseq.config.model import ArchitectureConfig
from fairseq.data.routed_pair import RoutedPair
from fairseq.errors import UserError, format_list
from fairseq.models.encoder_decoder_model import EncoderDecoderModel
from fairseq.models.stacks import Decoder, LayerStack, TransformerEncoder
from fairseq.models.translation_model import TranslationModel
from fairseq.modules.named_modules import NamedModules


class MultilingualTransformerModel(TranslationModel):
    def __init__(self, architecture: ArchitectureConfig, models: Mapping[LangPair, EncoderDecoderModel]) -> None:
        super().__init__(architecture)
        self.models = NamedModules({str(pair): model for pair, model in models.items()})  # upstream's tensor names
        self._encoders = {pair.source: model.encoder for pair, model in models.items()}
        self._decoders = {pair.target: model.decoder for pair, model in models.items()}

    def get_encoder(self, lang_pair: RoutedPair) -> TransformerEncoder:
        encoders = self.apply_extension(lang_pair)._encoders
        return _select_stack(encoders, lang_pair.source, self.architecture.share_encoders, "encoder")

    def get_decoder(self, lang_pair: RoutedPair) -> Decoder:
        decoders = self.apply_extension(lang_pair)._decoders
        return _select_stack(decoders, lang_pair.target, self.architecture.share_decoders, "decoder")


def _select_stack[Stack: LayerStack](stacks: Mapping[str, Stack], language: str, is_shared: bool, side: str) -> Stack:
    first_stack = next(iter(stacks.values()))
    if is_shared or language in first_stack.adapters:  # an added language uses the first stack
        return first_stack
    if language not in stacks:
        raise UserError(
            f"the model has no {side} for {language}, only for {format_list(stacks)}: "
            f"it was trained without --share-{side}s"
        )
    return stacks[language]
