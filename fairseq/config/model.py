"""Flags that describe a model or locate its files."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from fairseq.config.adapters import AdapterFilesConfig
from fairseq.config.checkpoint_paths import locate_checkpoints
from fairseq.config.data import DataConfig, DirectionConfig, TextConfig
from fairseq.config.flags import ConfigGroup, ConfigSection, flag, refuse_flags, require_same
from fairseq.config.presets import ABNET, BERT_ENCODER, MASK_PREDICT, PRESETS, T5
from fairseq.config.task import DictionaryFilesConfig, TaskConfig
from fairseq.errors import UserError

MAX_POSITIONS = 65535
LENGTH_CLASS_COUNT = 1024  # mask-predict chooses among the lengths below this, which count the final </s>

# Each implied flag and the flags that imply it, in dependency order.
_IMPLIED = {
    "share_encoder_embeddings": ("share_encoders", "share_all_embeddings"),
    "share_decoder_embeddings": ("share_decoders", "share_all_embeddings"),
    "share_decoder_input_output_embed": ("share_all_embeddings",),
}
_T5_FLAGS = {"head_dim", "gated_ffn", "relative_bias_buckets", "relative_bias_distance", "rms_norm_eps"}


@dataclass(frozen=True)
class ArchitectureConfig(ConfigSection):
    """Model (--arch sets the defaults; with a checkpoint, all of these come from it)"""

    is_model_dependent: ClassVar[bool] = True

    arch: str = flag("transformer", "the preset", aliases=["-a"], choices=list(PRESETS))
    encoder_layers: int = flag(6, "layers", at_least=1, at_most=1000)
    decoder_layers: int = flag(6, "layers", at_least=1, at_most=1000)
    encoder_embed_dim: int = flag(512, "width", at_least=2, at_most=65536)
    decoder_embed_dim: int = flag(0, "width (default: the encoder's)", at_least=0, at_most=65536)
    encoder_ffn_embed_dim: int = flag(2048, "feed-forward width", at_least=1)
    decoder_ffn_embed_dim: int = flag(0, "feed-forward width (default: the encoder's)", at_least=0)
    encoder_attention_heads: int = flag(8, "heads", at_least=1)
    decoder_attention_heads: int = flag(8, "heads", at_least=1)
    encoder_normalize_before: bool = flag(False, "LayerNorm before each block")
    decoder_normalize_before: bool = flag(False, "LayerNorm before each block")
    no_decoder_final_norm: bool = flag(False, "no LayerNorm after a pre-norm decoder")
    encoder_learned_pos: bool = flag(False, "learned positions")
    decoder_learned_pos: bool = flag(False, "learned positions")
    no_token_positional_embeddings: bool = flag(False, "no positions at all")
    layernorm_embedding: bool = flag(False, "LayerNorm after the embeddings")
    no_scale_embedding: bool = flag(False, "do not multiply embeddings by the square root of the width")
    activation_fn: str = flag(
        "relu", "the activation", choices=["relu", "gelu", "gelu_accurate", "gelu_fast", "swish", "tanh", "linear"]
    )
    max_source_positions: int = flag(1024, "the maximum source length, in tokens", at_least=2, at_most=MAX_POSITIONS)
    max_target_positions: int = flag(1024, "the maximum target length, in tokens", at_least=2, at_most=MAX_POSITIONS)
    share_decoder_input_output_embed: bool = flag(False, "the output layer is the decoder's embedding")
    share_all_embeddings: bool = flag(False, "one table for every embedding and output layer")
    share_encoder_embeddings: bool = flag(False, "one embedding for all source languages")
    share_decoder_embeddings: bool = flag(False, "one embedding for all target languages")
    share_encoders: bool = flag(False, "one encoder for all source languages")
    share_decoders: bool = flag(False, "one decoder for all target languages")
    adapter_dimension: int = flag(2048, "the width inside a BERT encoder's adapters", at_least=1, at_most=65536)
    enc_top_layer_adapter: int = flag(-1, "a BERT encoder has adapters from this layer on, counted from 0")
    dec_top_layer_adapter: int = flag(-1, "the same for a BERT decoder")
    head_dim: int = flag(0, "T5: the width of an attention head (default: width / heads)", at_least=0, at_most=65536)
    gated_ffn: bool = flag(False, "T5: multiply the activation by a second projection")
    relative_bias_buckets: int = flag(32, "T5: the position bias's entries for each head", at_least=4, at_most=1024)
    relative_bias_distance: int = flag(128, "T5: longer distances share a bucket", at_least=2, at_most=MAX_POSITIONS)
    rms_norm_eps: float = flag(1e-6, "T5: added to the mean square", at_least=0, at_most=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        for size in ("embed_dim", "ffn_embed_dim"):
            object.__setattr__(
                self, f"decoder_{size}", getattr(self, f"decoder_{size}") or getattr(self, f"encoder_{size}")
            )
        for implied, causes in _IMPLIED.items():
            object.__setattr__(self, implied, any(getattr(self, name) for name in (implied, *causes)))

    def validate(self) -> None:
        if self.relative_bias_distance <= self.relative_bias_buckets // 2:
            raise UserError("--relative-bias-distance must be more than half of --relative-bias-buckets")
        for side in ("encoder", "decoder"):
            width, heads = getattr(self, f"{side}_embed_dim"), getattr(self, f"{side}_attention_heads")
            if width % heads and not self.head_dim and side not in self.bert_sides:
                raise UserError(f"--{side}-embed-dim {width} is not a multiple of --{side}-attention-heads {heads}")
        if self.has_one_embedding and self.encoder_embed_dim != self.decoder_embed_dim:
            raise UserError("--share-all-embeddings needs --encoder-embed-dim and --decoder-embed-dim to be equal")
        if self.decodes_in_parallel and not self.bert_sides and self.max_target_positions >= LENGTH_CLASS_COUNT:
            raise UserError(f"mask-predict needs --max-target-positions below {LENGTH_CLASS_COUNT}")

    @property
    def decodes_in_parallel(self) -> bool:
        return self.arch.startswith((ABNET, MASK_PREDICT))

    @property
    def bert_sides(self) -> tuple[str, ...]:
        """The stacks that are pretrained BERTs, and have those BERTs' sizes."""
        if self.arch.startswith(ABNET):
            return "encoder", "decoder"
        return ("encoder",) if self.arch.startswith(BERT_ENCODER) else ()

    @property
    def has_one_embedding(self) -> bool:
        """Whether all encoders and decoders read one embedding table. T5's output layer may still be separate."""
        return self.share_all_embeddings or self.arch == T5

    @property
    def is_single_pair(self) -> bool:
        """Whether the model is built around one pair's dictionaries, as with BERTs or mask-predict."""
        return self.decodes_in_parallel or bool(self.bert_sides)

    @property
    def is_multilingual(self) -> bool:
        """Whether each language has an encoder and a decoder, which may be shared."""
        return self.arch.startswith("multilingual_")

    @property
    def preset(self) -> dict[str, Any]:
        """The defaults that --arch sets."""
        return PRESETS[self.arch]

    def resolve_preset(self) -> Self:
        if self.arch != T5:
            refuse_flags(self.get_non_default_values().keys() & _T5_FLAGS, f"is only for --arch {T5}")
        return self.with_defaults(self.preset)

    def resolve_stored(self, stored: Self, checkpoint_name: object) -> Self:
        """Return `stored`, after refusing explicit flags that describe another model. Only length limits may change."""
        expected = self.get_explicit_values()
        if expected.pop("arch", stored.arch) != stored.arch:
            # Another preset's name is no conflict if, with the other flags, it describes the same model.
            expected = self.resolve_preset().get_values()
            if self.is_multilingual == stored.is_multilingual:
                del expected["arch"]
        is_learned = {
            "max_source_positions": stored.encoder_learned_pos,
            "max_target_positions": stored.decoder_learned_pos,
        }
        limit_names = {name for name in is_learned if not is_learned[name]}
        require_same(
            {name: value for name, value in expected.items() if name not in limit_names}, stored, checkpoint_name
        )
        limits = {name: getattr(self, name) for name in limit_names & self.explicit_names}
        return stored.from_values(stored.get_values() | limits).with_defaults({})


@dataclass(frozen=True)
class DropoutConfig(ConfigSection):
    """Dropout (never taken from a checkpoint)"""

    dropout: float = flag(0.1, "on embeddings and each block's output", at_least=0, at_most=0.99)
    attention_dropout: float = flag(0.0, "on attention weights", at_least=0, at_most=0.99)
    activation_dropout: float = flag(
        0.0, "inside feed-forward blocks", aliases=["--relu-dropout"], at_least=0, at_most=0.99
    )
    adapter_dropout: float = flag(
        0.0, "the probability that a batch skips an adapter in a layer", at_least=0, at_most=0.99
    )
    bert_dropout: float | None = flag(None, "inside BERTs (default: from their configs)", at_least=0, at_most=0.99)


@dataclass(frozen=True)
class ModelPathConfig(ConfigSection):
    """Model"""

    path: str = flag(
        "",
        "a checkpoint, a hub name or a directory; several, joined by ':', are an ensemble",
        parse=locate_checkpoints,
        separator=os.pathsep,
    )

    def list_paths(self) -> list[Path]:
        if not self.path:
            raise UserError("name the checkpoint with --path")
        return [Path(path) for path in ([self.path] if os.path.isfile(self.path) else self.path.split(os.pathsep))]


@dataclass(frozen=True)
class PretrainedCopyConfig(ConfigSection):
    """Pretrained parent"""

    pretrained: str | None = flag(
        None, "a copy of the pretrained model that a checkpoint refers to, if the original is unavailable"
    )


@dataclass(frozen=True)
class BertNamesConfig(ConfigSection):
    """Pretrained BERTs"""

    bert_model_name: str | None = flag(None, "the source language's: a hub name or a directory")
    decoder_bert_model_name: str | None = flag(None, "the target language's")


@dataclass(frozen=True)
class PluginConfig(ConfigSection):
    """Plug-ins"""

    user_dir: Path | None = flag(None, "import this Python package or file, which registers adapter types")


@dataclass(frozen=True)
class ModelConfig(ConfigGroup):
    """The flags that `load_model` reads."""

    data: DataConfig
    languages: DirectionConfig
    adapter_files: AdapterFilesConfig
    text: TextConfig
    dictionary_files: DictionaryFilesConfig
    task: TaskConfig
    architecture: ArchitectureConfig
    bert_names: BertNamesConfig
    pretrained_copy: PretrainedCopyConfig
    plugins: PluginConfig
