"""Evaluating a saved model on validation sets, for fairseq-validate."""

from dataclasses import replace

from fairseq.checkpoints.checkpoint import Checkpoint
from fairseq.checkpoints.run_state import RunState
from fairseq.config.commands import ValidateConfig
from fairseq.criterions.selection import create_criterion
from fairseq.distributed.workers import Workers
from fairseq.inference.engine import Engine
from fairseq.results import ValidateResult
from fairseq.tasks.direction import select_pairs
from fairseq.training.reporter import Reporter
from fairseq.training.validator import ValidatorConfig, create_valid_sets
from fairseq.training.wandb_run import WandbIdentity


def validate_checkpoint(config: ValidateConfig) -> ValidateResult:
    workers = replace(config.engine.workers, distributed_world_size=1)  # one device is enough for a validation set
    engine = Engine.load(replace(config.engine, workers=workers))
    checkpoint = Checkpoint.load(config.engine.model_path.list_paths()[0])
    defaults = {} if "criterion" in config.criterion.explicit_names else checkpoint.settings
    criterion = create_criterion(config.criterion, config.masked_loss, engine.task.architecture, defaults)
    pairs = config.validation.eval_lang_pairs or select_pairs(
        config.engine.model.languages, engine.task.list_usable_pairs(), checkpoint.path
    )
    directions = [engine.get_direction(pair, config.domain.domain) for pair in pairs]
    validator_config = ValidatorConfig(config.validation, config.scoring, config.engine.batch)
    state, metrics = RunState.from_checkpoint(checkpoint), {}
    epoch = state.epoch if state.position else state.epoch - 1
    with Reporter(config.logging) as reporter:
        valid_sets = create_valid_sets(validator_config, engine, directions, criterion, Workers())
        reporter.start_wandb_run(WandbIdentity(checkpoint.path.absolute().parent.name), config.flag_values)
        for valid_set in valid_sets:
            metrics[valid_set.name] = valid_set.evaluate(state.num_updates)
            reporter.log_summary(valid_set.name, epoch, metrics[valid_set.name])
    return ValidateResult(metrics)
