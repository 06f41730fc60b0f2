"""Loading an ensemble and running one batch. Each function is picklable, so that it can also run in a replica."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch

from fairseq.checkpoints.checkpoint import Checkpoint
from fairseq.checkpoints.loading import LoadedModel, load_model
from fairseq.config.commands import EngineConfig
from fairseq.config.inference import SearchConfig
from fairseq.config.presets import T5
from fairseq.data.examples import Examples
from fairseq.data.routed_pair import RoutedPair
from fairseq.generation.mask_predict import MaskPredictGenerator
from fairseq.generation.search_types import Hypothesis, SearchRequest
from fairseq.generation.sequence_scorer import score_examples
from fairseq.models.mask_predict_model import MaskPredictModel
from fairseq.models.translation_model import TranslationModel
from fairseq.modules.backend_module import set_backend
from fairseq.ops import device as devices
from fairseq.ops.selection import create_backend
from fairseq.utils.ragged import Ragged

logger = logging.getLogger(__name__)

type Models = Sequence[TranslationModel]  # more than one are an ensemble
type ConfigureFunction = Callable[[Models], None]


@torch.inference_mode(False)  # weights need version counters, which invalidate their prepared copies
def load_ensemble(config: EngineConfig, device_index: int | None, is_one_of_several: bool) -> list[LoadedModel]:
    """Load the models of --path. Without `device_index` they stay on the CPU, as metadata for the replicas."""
    device, paths = devices.choose_device(config.device, device_index or 0), config.model_path.list_paths()
    members = []
    for path in paths:
        member = load_model(
            Checkpoint.load(path),
            config.model,
            is_one_of_several=is_one_of_several or len(paths) > 1,
            dictionary_directory=paths[0].parent,
        )
        model = member.model.eval().requires_grad_(False)
        exceeds_float16 = member.task.architecture.arch == T5
        precision = devices.choose_inference_precision(config.device, config.speed, device, exceeds_float16)
        if device_index is None:
            logger.info(f"loaded {path}")
        else:
            set_backend(model, create_backend(config.device.backend, device, precision, model.head_dim))
            logger.info(f"loaded {path} on {devices.describe_backend(model.backend)}")
            if precision == torch.int8 and len(paths) == 1:
                member = member.pack_file_adapters()
        members.append(member)
    return members


def load_replica(config: EngineConfig, device_index: int) -> Models:
    """The launching process has already checked the flags against the models."""
    return [member.model for member in load_ensemble(config, device_index, is_one_of_several=True)]


@dataclass(frozen=True)
class MaskPredictBatch:
    """A `BatchFunction`. It is a value, so that the jobs of different calls can share a batch."""

    search: SearchConfig

    def __call__(self, models: Models, batch: Sequence[SearchRequest]) -> list[list[Hypothesis]]:
        generator = MaskPredictGenerator(cast(Sequence[MaskPredictModel], models), self.search)
        return [hypotheses[: self.search.nbest] for hypotheses in generator.generate(batch)]


@dataclass(frozen=True)
class ScoringBatch:
    """A `BatchFunction`, whose items are a framed source and a framed target."""

    lang_pair: RoutedPair
    decoder_start: int

    def __call__(self, models: Models, batch: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[Hypothesis]:
        sources, targets = map(Ragged.from_arrays, zip(*batch, strict=True))
        return score_examples(models, Examples(self.lang_pair, sources, targets, self.decoder_start))
