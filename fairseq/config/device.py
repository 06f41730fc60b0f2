"""Flags for the device and the precision."""

from dataclasses import dataclass

from fairseq.config.flags import ConfigSection, flag
from fairseq.errors import UserError


@dataclass(frozen=True)
class DeviceConfig(ConfigSection):
    """Device and precision"""

    cpu: bool = flag(False, "run on the CPU even if there is a GPU")
    fp32: bool = flag(False, "float32 matrix multiplications (the default, except in training with native bfloat16)")
    bf16: bool = flag(False, "bfloat16 matrix multiplications", aliases=["--memory-efficient-bf16"])
    fp16: bool = flag(False, "float16 matrix multiplications", aliases=["--memory-efficient-fp16", "--amp"])
    backend: str | None = flag(None, "the kernels (default: the device's)", choices=["cpu", "cuda", "reference"])
    seed: int = flag(1, "seed of initialization, data order, dropout and sampling", at_least=0, at_most=2**31 - 1)

    def validate(self) -> None:
        if self.fp32 + self.bf16 + self.fp16 > 1:
            raise UserError("choose one of --fp32, --bf16 and --fp16")

    @property
    def has_explicit_precision(self) -> bool:
        return self.fp32 or self.bf16 or self.fp16


@dataclass(frozen=True)
class SpeedConfig(ConfigSection):
    """Speed"""

    int8: bool = flag(False, "8-bit matrix multiplications, on a CPU")
    fast: bool = flag(False, "the device's fastest precision, and --beam-threshold 1.5")


@dataclass(frozen=True)
class QuantizedParentConfig(ConfigSection):
    """Speed"""

    int8: bool = flag(False, "with --finetune on a CPU: 8-bit matrix multiplications in the frozen parent")
