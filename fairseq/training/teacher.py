"""The frozen model of --distil-teacher, whose translations a run trains on."""

from dataclasses import dataclass, replace
from pathlib import Path

from fairseq.checkpoints.checkpoint import Checkpoint
from fairseq.checkpoints.loading import LoadedModel, load_model
from fairseq.checkpoints.run_state import RunState
from fairseq.config.adapters import AdapterFilesConfig
from fairseq.config.checkpoint_paths import locate_checkpoint
from fairseq.config.commands import TrainConfig
from fairseq.config.model import ArchitectureConfig
from fairseq.errors import UserError, format_list
from fairseq.models.translation_model import TranslationModel
from fairseq.modules.backend_module import set_backend
from fairseq.ops.backend import Backend
from fairseq.ops.selection import create_backend
from fairseq.tasks.direction import Direction


@dataclass
class Teacher:
    path: Path
    loaded: LoadedModel
    domain: str | None
    _has_backend: bool = False

    def create_direction(self, student_direction: Direction) -> Direction:
        """The two models exchange token ids, so they need the same dictionaries."""
        task = self.loaded.task
        task.require_translatable(pair := task.resolve_pair(student_direction.lang_pair.pair))
        direction = self.loaded.create_direction(pair, self.domain)
        if (
            direction.source_dictionary != student_direction.source_dictionary
            or direction.target_dictionary != student_direction.target_dictionary
        ):
            raise UserError(f"--distil-teacher {self.path} has other dictionaries for {pair} than the model to train")
        return direction

    def prepare_model(self, student_backend: Backend) -> TranslationModel:
        """Return the model, on the device and in the precision of `student_backend`."""
        model = self.loaded.model
        if not self._has_backend:
            name, device, precision = student_backend.name, student_backend.device, student_backend.precision
            set_backend(model, create_backend(name, device, precision, model.head_dim))
            self._has_backend = True
        return model


def load_teacher(config: TrainConfig) -> Teacher | None:
    """The teacher's domain is that of its adapter files, or else the one that its run trained."""
    if not config.synthetic_data.distil_teacher:
        return None
    location, *adapter_paths = config.synthetic_data.distil_teacher
    checkpoint = Checkpoint.load(path := Path(locate_checkpoint(str(location))))
    files, architecture = AdapterFilesConfig(tuple(adapter_paths)), ArchitectureConfig.from_values({})
    model_config = replace(config.model, adapter_files=files, architecture=architecture)
    loaded = load_model(checkpoint, model_config, is_one_of_several=True)
    if loaded.task.architecture.decodes_in_parallel:
        raise UserError(f"--distil-teacher {path} is a mask-predict model, which is not supported")
    loaded.model.eval().requires_grad_(False)
    registry = loaded.task.adapters
    domain = registry.select_domain(None if registry.file_domains else RunState.from_checkpoint(checkpoint).domain)
    if domain is None and registry.domains:
        raise UserError(
            f"--distil-teacher {path} does not say which of its domains ({format_list(registry.domains)}) to use; "
            "export that domain's adapter file, and list it after the checkpoint"
        )
    return Teacher(path, loaded, domain)
