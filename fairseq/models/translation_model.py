"""The base class of all models: an encoder and a decoder for each direction, with adapters on their layers."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fairseq.config.model import ArchitectureConfig
from fairseq.data.routed_pair import AdapterSegment, RoutedPair
from fairseq.models.batch import Batch, PackedTokens
from fairseq.models.stacks import Decoder, LayerStack, TransformerDecoder, TransformerEncoder
from fairseq.modules.backend_module import BackendModule
from fairseq.modules.decoder_cache import DecoderCache
from fairseq.modules.embeddings import Embedding
from fairseq.modules.linear import Linear, Projection
from fairseq.modules.multihead_attention import CrossAttention, EncoderKV, MultiheadAttention
from fairseq.modules.transformer_layer import AdapterLayer, CrossAttentionAdapter
from fairseq.ops.layout import Layout
from fairseq.utils.grouping import group_indices
from fairseq.utils.ragged import Ragged


class TranslationModel(BackendModule):
    """Parameters are uninitialized when a model is built: load them, or call `initialize_parameters`."""

    def __init__(self, architecture: ArchitectureConfig) -> None:
        super().__init__()
        self.architecture = architecture
        # Those of a pretrained model. A checkpoint stores them only if they are trained.
        self.external_parameters: set[nn.Parameter] = set()

    def get_encoder(self, lang_pair: RoutedPair) -> TransformerEncoder:
        raise NotImplementedError

    def get_decoder(self, lang_pair: RoutedPair) -> Decoder:
        raise NotImplementedError

    def apply_extension(self, lang_pair: RoutedPair) -> Self:
        """Return the model that has the direction's modules."""
        return self if lang_pair.extension is None else lang_pair.extension.get_model(self)

    @property
    def device(self) -> torch.device:
        return self.backend.device

    @property
    def head_dim(self) -> int:
        """The width of the widest attention head."""
        return max(layer.width // layer.heads for layer in self.modules() if isinstance(layer, MultiheadAttention))

    def compute_encoder_kv(self, source: PackedTokens, *, lang_pair: RoutedPair) -> list[EncoderKV]:
        encoded = self.get_encoder(lang_pair)(source, lang_pair=lang_pair)
        return self.get_decoder(lang_pair).compute_encoder_kv(encoded, source.layout, lang_pair=lang_pair)

    def forward(self, batch: Batch, *, lang_pair: RoutedPair) -> Tensor:
        """The decoder's states, [target tokens, width]. The loss applies the output projection itself."""
        encoder_kv = self.compute_encoder_kv(batch.source, lang_pair=lang_pair)
        return self.get_decoder(lang_pair)(batch.decoder_input, encoder_kv, lang_pair=lang_pair)

    def start_search(self, sources: Sequence[np.ndarray], *, lang_pairs: Sequence[RoutedPair]) -> DecoderCache:
        """`lang_pairs` must share a decoder. Sources that share an encoder are encoded in one batch."""
        groups: dict[Hashable, dict[tuple[str, ...], list[int]]] = {}  # source indices by encoder, then by adapters
        for pair, indices in group_indices(lang_pairs).items():
            group = groups.setdefault((self._get_stack_key(pair, 0), pair.external_language_token), {})
            group.setdefault(pair.adapters[0], []).extend(indices)
        encoded, order = [], []
        for group in groups.values():
            source_indices = [index for indices in group.values() for index in indices]
            segments = tuple(
                AdapterSegment(names, sum(len(sources[index]) for index in indices)) for names, indices in group.items()
            )
            pair = replace(lang_pairs[source_indices[0]], encoder_segments=segments)
            source = Ragged.from_arrays([sources[index] for index in source_indices])
            encoder, tokens = self.get_encoder(pair), PackedTokens.from_ragged(source, self.device)
            packed = [lang_pairs[index].packed_adapters[0] for index in source_indices]
            row_adapters = encoder.create_row_adapters(packed, source.lengths)
            encoded.append(encoder(tokens, lang_pair=pair, row_adapters=row_adapters))
            order += source_indices
        lengths = np.array([len(sources[index]) for index in order])
        layout = Layout.from_lengths(lengths, self.device).select(np.argsort(order))
        decoder = self.get_decoder(pair)
        row_adapters = decoder.create_row_adapters([lang_pairs[index].packed_adapters[1] for index in order], lengths)
        encoder_kv = decoder.compute_encoder_kv(torch.cat(encoded), layout, lang_pair=pair, row_adapters=row_adapters)
        return DecoderCache([layer_kv.keys for layer_kv in encoder_kv], layout, self.backend.create_step_runner())

    def initialize_parameters(self) -> None:
        # Later classes override earlier ones: attention has a separate scheme, and an output layer may be tied.
        for kind in (Linear, MultiheadAttention, TransformerDecoder, Embedding, AdapterLayer, CrossAttentionAdapter):
            for module in self.modules():
                if isinstance(module, kind):
                    module.reset_parameters()
        # mBART and BERT use BERT's initialization.
        prefixes = ("",) if self.architecture.arch.startswith("mbart") else self.architecture.bert_sides
        for name, parameter in self.named_parameters():
            if name.startswith(prefixes) and "norm" not in name and ".adapters." not in name:
                if parameter.dim() == 2:
                    nn.init.normal_(parameter, std=0.02)
                else:
                    nn.init.zeros_(parameter)

    def get_stacks(self, lang_pair: RoutedPair) -> tuple[LayerStack, LayerStack]:
        return self.get_encoder(lang_pair), self.get_decoder(lang_pair)

    def get_batch_key(self, lang_pair: RoutedPair) -> Hashable:
        """Directions with the same key can be searched in one batch. Only the model's own LoRA must be equal."""
        return self._get_stack_key(lang_pair, 1)

    def _get_stack_key(self, lang_pair: RoutedPair, side: int) -> Hashable:
        """Identify the weights that all rows of a batch share in the encoder (`side` 0) or the decoder (1)."""
        stack = self.get_stacks(lang_pair)[side]
        segments = lang_pair.decoder_segments if side else lang_pair.encoder_segments
        lora = (adapter for layer in stack.layers for adapter in layer.adapters.get_lora_adapters(segments))
        return stack, stack.get_vocabulary(lang_pair.languages[side]), *lora

    def get_route_key(self, lang_pair: RoutedPair, side: int) -> Hashable:
        """Directions with the same key run the same computation in the encoder (`side` 0) or the decoder (1)."""
        stack, names = self.get_stacks(lang_pair)[side], lang_pair.adapters[side]
        present = tuple(name for name in names if any(name in layer.adapters for layer in stack.layers))
        return (
            stack,
            stack.get_vocabulary(lang_pair.languages[side]),
            present,
            None if side else lang_pair.external_language_token,
        )

    def get_trainable_blocks(self) -> tuple[list[list[nn.Parameter]], list[list[nn.Parameter]]]:
        """The trainable parameters, with those of one fused multiplication in one block.

        The first list has those that a forward pass reads before the decoder, and the second the decoder's.
        """
        fused: dict[Tensor, list[Tensor]] = {}
        pre_decoder: set[Tensor] = set()
        for module in self.modules():
            for projection in vars(module).values():
                if isinstance(projection, Projection) and len(projection.layers) > 1:
                    fused |= {parameter: block for block in projection.parameters for parameter in block}
            if isinstance(module, CrossAttention):
                pre_decoder.update(*module.project_source.parameters)
            elif isinstance(module, TransformerEncoder):
                pre_decoder.update(module.parameters())
        blocks: list[Any] = [
            fused.get(parameter, [parameter]) for parameter in self.parameters() if parameter.requires_grad
        ]
        blocks = list({block[0]: block for block in blocks}.values())
        return [block for block in blocks if block[0] in pre_decoder], [
            block for block in blocks if block[0] not in pre_decoder
        ]

    def named_adapter_parameters(self, names: Collection[str]) -> dict[str, nn.Parameter]:
        """Return the parameters of the adapters in `names`, from all stacks."""
        return {key: parameter for key, parameter in self.named_parameters() if parse_adapter_name(key) in names}

    def get_active_parameters(self, lang_pair: RoutedPair) -> list[nn.Parameter]:
        """Return the parameters that a direction's loss depends on. A shared one may be repeated."""
        parent_parameters, adapter_parameters = [], []
        for stack, names in zip(self.get_stacks(lang_pair), lang_pair.adapters, strict=True):
            for key, parameter in stack.named_parameters():
                if (name := parse_adapter_name(key)) is None:
                    parent_parameters.append(parameter)
                elif name in names:
                    adapter_parameters.append(parameter)
        if token := lang_pair.external_language_token:
            adapter_parameters.append(self.get_encoder(lang_pair).get_vocabulary(token[0]).embed_tokens.weight)
        return parent_parameters + adapter_parameters


def parse_adapter_name(key: str) -> str | None:
    """Return the name of the adapter that holds the tensor `key`, or None for a parent's tensor."""
    return f".{key}".partition(".adapters.")[2].partition(".")[0] or None
