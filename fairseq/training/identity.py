"""A run's identity: its training data and its adapters. A --save-dir is continued only with the same ones.

The third part, its parent, is known before the model is built, and is checked in `resume.py`.
"""

import hashlib
from itertools import count, product
from pathlib import Path

from fairseq.checkpoints.checkpoint import Checkpoint
from fairseq.checkpoints.run_state import RunState
from fairseq.config.commands import TrainConfig
from fairseq.config.lang_pair import SIDES, LangPair
from fairseq.data.indexed import append_suffix
from fairseq.errors import UserError, format_list
from fairseq.models.translation_model import parse_adapter_name
from fairseq.training.resume import StartPoint
from fairseq.training.setup import TrainingSetup
from fairseq.training.synthetic_data import list_synthetic_pairs

# The files share 64 MiB of reading, which bounds the start-up time. A larger one is sampled in evenly spaced blocks.
_BLOCK_BYTES, _TOTAL_BLOCKS, _MIN_FILE_BLOCKS = 1 << 16, 1024, 4


def compute_data_fingerprint(config: TrainConfig, setup: TrainingSetup) -> str:
    """Hash the directions and the content of their training files in every shard, but not their location."""
    synthetic_config, split_names = config.synthetic_data, config.epoch.split_names
    languages = [*synthetic_config.denoise, *(pair.target for pair in synthetic_config.backtranslate)]
    languages += [pair.source for pair in synthetic_config.distil]
    pairs = sorted({*setup.pairs, *(LangPair(language, language) for language in languages)}, key=str)
    digest = hashlib.sha256(
        format_list(sorted(map(str, {*setup.pairs, *list_synthetic_pairs(synthetic_config)}))).encode()
    )
    paths: list[Path] = []
    for data_bin in setup.loaded.resources.data_bins:
        for pair, split in product(pairs, split_names):
            for name in (f"{split}{index or ''}" for index in count()):
                prefixes = [
                    prefix for language in pair.languages if (prefix := data_bin.find_prefix(name, pair, language))
                ]
                if not prefixes:
                    break
                paths += [append_suffix(prefix, suffix) for prefix in prefixes for suffix in (".idx", ".bin")]
    paths = list(dict.fromkeys(paths))  # the files of de-en also serve en-de
    for path in paths:
        digest.update(_hash_file(path, max(_TOTAL_BLOCKS // len(paths), _MIN_FILE_BLOCKS)))
    return digest.hexdigest()[:16]


def _hash_file(path: Path, block_count: int) -> bytes:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as stream:
        for offset in range(0, size, max(size // block_count, _BLOCK_BYTES)):
            stream.seek(offset)
            digest.update(stream.read(_BLOCK_BYTES))
    return digest.digest()


def check_identity(config: TrainConfig, start: StartPoint, setup: TrainingSetup, plan_fingerprint: int) -> bool:
    """Record the data's fingerprint in `start.state`, and refuse to continue a run that had other data or adapters.

    Returns whether the data has changed, which --continue-with-new-data allows.
    """
    save_config, state = config.save, start.state
    state.data_fingerprint = compute_data_fingerprint(config, setup)
    has_new_data = False
    previous_checkpoints = () if save_config.no_save else start.previous_checkpoints
    for checkpoint in previous_checkpoints:
        is_new = _has_other_data(checkpoint, state, setup, plan_fingerprint)
        if is_new and not config.restore.continue_with_new_data:
            pairs = format_list(LangPair(*pair) for pair in RunState.from_checkpoint(checkpoint).pairs or state.pairs)
            raise UserError(
                f"--save-dir {save_config.save_dir} holds a run on other training data ({pairs:.100} from "
                f"{checkpoint.settings.get('data')} as it was then); choose another --save-dir, or add "
                "--continue-with-new-data to train that run further and replace its checkpoints"
            )
        if checkpoint.metadata and (difference := _find_adapter_difference(config, checkpoint, state, setup, is_new)):
            raise UserError(
                f"--save-dir {save_config.save_dir} holds a run with other adapters: {difference}; "
                "choose another --save-dir, or repeat that run's adapter flags"
            )
        has_new_data |= is_new
    if state.finetune and not start.is_resumed and (layers := _find_other_layers(config, state, setup)):
        raise UserError(f"{layers[0]} has no effect, because the checkpoint's adapters keep their layers; remove it")
    return has_new_data


def _has_other_data(checkpoint: Checkpoint, state: RunState, setup: TrainingSetup, plan_fingerprint: int) -> bool:
    previous, data_bins = RunState.from_checkpoint(checkpoint), setup.loaded.resources.data_bins
    if previous.data_fingerprint:
        return previous.data_fingerprint != state.data_fingerprint
    # Before format version 3 there is only the plan's fingerprint, which also depends on batch flags and on the shard.
    if not previous.plan_key or previous.plan_key.split()[0] == str(plan_fingerprint):
        return False
    has_other_path = Path(checkpoint.settings["data"]).resolve() != data_bins[0].path.resolve()
    return has_other_path or (previous.command_digest == state.command_digest and len(data_bins) == 1)


def _find_adapter_difference(
    config: TrainConfig, checkpoint: Checkpoint, state: RunState, setup: TrainingSetup, has_new_data: bool
) -> str | None:
    """Describe how the adapters differ from those of `checkpoint`. New data may add languages, and so adapters."""
    previous, entries = RunState.from_checkpoint(checkpoint), setup.loaded.task.adapters.entries
    if previous.domain != state.domain:
        return f"its --domain is {previous.domain or 'none'}, not {state.domain or 'none'}"
    if previous.frozen_adapters != state.frozen_adapters:
        previous_names, current_names = format_list(previous.frozen_adapters), format_list(state.frozen_adapters)
        return f"its frozen --adapters are {previous_names}, not {current_names}"
    if has_new_data or not state.finetune:
        return None
    for name, stored in checkpoint.metadata.get("adapters", {}).items():
        if name in entries and set(stored["members"]) != set(entries[name].members):
            return f"its {name} is {format_list(stored['members'])}, not {format_list(entries[name].members)}"
    keys = setup.loaded.model.named_adapter_parameters(entries).keys()
    if added_keys := sorted(keys - checkpoint.content["model"].keys()):
        return f"it has no {added_keys[0].partition('.adapters.')[0]} adapter for {parse_adapter_name(added_keys[0])}"
    layers = _find_other_layers(config, state, setup)
    return layers and f"its {layers[0]} are not {layers[1]}"


def _find_other_layers(config: TrainConfig, state: RunState, setup: TrainingSetup) -> tuple[str, str] | None:
    """Return the name and value of an --*-adapter-layers flag whose layers none of the trained adapters has."""
    entries = setup.loaded.task.adapters.entries
    keys = setup.loaded.model.named_adapter_parameters(entries).keys()
    for side in SIDES:
        if (explicit_indices := getattr(config.adapters, f"{side}_adapter_layers")) is not None:
            names = (name for name in state.trained_adapters if any(side in stack for stack in entries[name].stacks))
            layers: dict[str | None, set[int]] = {name: set() for name in names}
            for key in keys:
                if (suffix := key.partition(".adapters.")[0].partition(f"{side}.layers.")[2]) and parse_adapter_name(
                    key
                ) in layers:
                    layers[parse_adapter_name(key)].add(int(suffix.partition(".")[0]))
            if layers and set(explicit_indices) not in layers.values():
                return f"--{side}-adapter-layers", format_list(explicit_indices)
    return None
