"""The part of a model that one direction uses, which is what the other libraries can hold."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fairseq.checkpoints.formats.peft_files import LoraUpdate
from fairseq.checkpoints.formats.transformers_names import MODEL_PREFIX, T5_FAMILIES, to_transformers_name
from fairseq.config.lang_pair import SIDES
from fairseq.errors import UserError
from fairseq.models.stacks import LayerStack
from fairseq.models.translation_model import TranslationModel
from fairseq.modules.embeddings import LearnedPositions, SinusoidalPositions
from fairseq.modules.linear import Linear
from fairseq.tasks.direction import Direction
from fairseq.tasks.task import Task
from fairseq.utils.pretrained_files import PretrainedFiles

BANNED_SCORE = -1e4  # a logit or a log-probability that is never chosen, and is finite in float16


@dataclass(frozen=True)
class RoutedModel:
    task: Task
    model: TranslationModel
    direction: Direction  # whose adapters are all LoRA
    parent_copy_name: str | None  # the value of --pretrained

    @property
    def stacks(self) -> dict[str, LayerStack]:
        return dict(zip(SIDES, self.model.get_stacks(self.direction.lang_pair), strict=True))

    @property
    def output_projection(self) -> Linear:
        return self.model.get_decoder(self.direction.lang_pair).output_projection

    def iterate_linear_layers(self) -> Iterator[tuple[str, Linear, list[LoraUpdate]]]:
        """Yield each linear layer that LoRA can apply to, after its name and before its active updates."""
        for (side, stack), adapter_names in zip(self.stacks.items(), self.direction.lang_pair.adapters, strict=True):
            module_names = {module: name for name, module in stack.named_modules(prefix=side)}
            for layer in stack.layers:
                adapters = [layer.adapters[name] for name in adapter_names if name in layer.adapters]
                for projection in layer.get_projections().values():
                    count = len(projection.layers)
                    for index, linear in enumerate(projection.layers):
                        updates = [
                            LoraUpdate(factors.down.chunk(count)[index], factors.up.chunk(count)[index], factors.scale)
                            for factors in (adapter.by_projection[projection] for adapter in adapters)
                        ]
                        yield module_names[linear], linear, updates

    def merge_adapters(self) -> None:
        """Add the active updates to the model's weights. Memory-mapped weights are replaced, not written to."""
        for _, linear, updates in self.iterate_linear_layers():
            for down, up, scale in updates:
                linear.weight.data = linear.weight.addmm(up, down, alpha=scale)

    def get_transformers_name(self, family: str, our_name: str) -> str:
        """Return the full name of a module or a tensor in the class for `family`, a model_type."""
        name = to_transformers_name(family, our_name, self.task.architecture.gated_ffn)
        has_prefix = family not in T5_FAMILIES and name.startswith((*SIDES, "shared"))
        return MODEL_PREFIX + name if has_prefix else name

    def get_position_table(self, side: str) -> torch.Tensor:
        """Return the embedding of each position from 0, [positions, width]. It is zero if the stack has none."""
        stack, architecture = self.stacks[side], self.task.architecture
        count = architecture.max_source_positions if side == "encoder" else architecture.max_target_positions
        if isinstance(stack.embed_positions, SinusoidalPositions):
            return stack.embed_positions.table
        if isinstance(stack.embed_positions, LearnedPositions):
            return stack.embed_positions.weight[-count:]
        return torch.zeros(count, stack.shape.width)

    def locate_parent_files(self) -> PretrainedFiles:
        """Return the files of the pretrained parent, which have its config and its tokenizer."""
        spec = self.task.pretrained
        assert spec is not None
        if self.parent_copy_name:
            return PretrainedFiles.locate(self.parent_copy_name)
        source = PretrainedFiles(spec.name, spec.revision)
        if not (spec.revision or source.find_file("config.json")):
            raise UserError(
                f"the export needs the files of {spec.name}, which is absent; name a copy with --pretrained"
            )
        return source
