"""A model that predicts the target length, and then predicts masked tokens with a bidirectional decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq.config.model import LENGTH_CLASS_COUNT, ArchitectureConfig
from fairseq.data.routed_pair import RoutedPair
from fairseq.models.batch import PackedTokens
from fairseq.models.encoder_decoder_model import EncoderDecoderModel
from fairseq.models.stacks import Decoder, TransformerEncoder
from fairseq.modules.embeddings import Embedding
from fairseq.modules.multihead_attention import EncoderKV
from fairseq.ops.backend import Hidden
from fairseq.ops.layout import Layout
from fairseq.text.dictionary import Dictionary


class MaskPredictModel(EncoderDecoderModel):
    def __init__(
        self, architecture: ArchitectureConfig, encoder: TransformerEncoder, decoder: Decoder, *dictionaries: Dictionary
    ) -> None:
        super().__init__(architecture, encoder, decoder)
        self.source_dictionary, self.target_dictionary = dictionaries
        # Row 0 embeds a length token that precedes the source. The other rows project its final state to logits.
        self.embed_lengths = Embedding(LENGTH_CLASS_COUNT, encoder.shape.width)

    def initialize_parameters(self) -> None:
        super().initialize_parameters()
        nn.init.normal_(self.embed_lengths.weight, std=0.02)

    def encode_source(
        self,
        source: PackedTokens,
        *,
        lang_pair: RoutedPair,
        extended: Layout | None = None,
        row_count: int | None = None,
    ) -> tuple[list[EncoderKV], Tensor]:
        """Return the encoder's keys and values, and the length logits, [sentences, LENGTH_CLASS_COUNT].

        A padded batch also passes its source layout including the length tokens, and the logits' padded `row_count`.
        """
        layout = extended or Layout.from_lengths(source.layout.lengths + 1, self.device)
        length_table = self.embed_lengths.weight
        # Sentence i is offset by i + 1 rows in the extended layout. Padding rows read an arbitrary row.
        rows = torch.arange(len(layout.rows), device=self.device)
        token_rows = (rows - layout.table[1] - 1).clamp_(0, len(source.tokens) - 1)
        extended_rows = torch.arange(len(source.tokens), device=self.device) + source.layout.table[1] + 1
        embedded = self.encoder.embed(source.tokens, source.layout.positions, lang_pair.source).residual
        x = torch.where(layout.positions[:, None] == 0, length_table[0], embedded.index_select(0, token_rows))
        x = self.encoder.run_layers(Hidden(x, x), layout, lang_pair=lang_pair)
        length_states = x.index_select(0, layout.table[2, : row_count or len(layout.lengths)])
        logits = F.pad(F.linear(length_states.float(), length_table[1:]), (1, 0), value=-torch.inf)
        encoded = x.index_select(0, extended_rows.clamp_(max=len(x) - 1))
        return self.decoder.compute_encoder_kv(encoded, source.layout, lang_pair=lang_pair), logits

    def get_active_parameters(self, lang_pair: RoutedPair) -> list[nn.Parameter]:
        return [*super().get_active_parameters(lang_pair), self.embed_lengths.weight]
