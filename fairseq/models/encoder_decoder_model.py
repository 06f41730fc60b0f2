"""One encoder and one decoder, for every direction."""

from fairseq.config.model import ArchitectureConfig
from fairseq.data.routed_pair import RoutedPair
from fairseq.models.stacks import Decoder, TransformerEncoder
from fairseq.models.translation_model import TranslationModel


class EncoderDecoderModel(TranslationModel):
    def __init__(self, architecture: ArchitectureConfig, encoder: TransformerEncoder, decoder: Decoder) -> None:
        super().__init__(architecture)
        self.encoder, self.decoder = encoder, decoder

    def get_encoder(self, lang_pair: RoutedPair) -> TransformerEncoder:
        return self.apply_extension(lang_pair).encoder

    def get_decoder(self, lang_pair: RoutedPair) -> Decoder:
        return self.apply_extension(lang_pair).decoder
