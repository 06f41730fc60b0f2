"""The state of a training run: everything that resuming needs, except weights and optimizer moments."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from fairseq.checkpoints.checkpoint import Checkpoint
from fairseq.criterions.cross_entropy import LossSums
from fairseq.optim.loss_scale import LossScale
from fairseq.utils.serialization import Key, from_record


@dataclass
class Meters:
    """Sums over the updates of one epoch or one --log-interval."""

    sums_by_pair: Annotated[dict[str, LossSums], Key("sums")] = field(default_factory=dict)
    update_count: Annotated[int, Key("updates")] = 0
    gradient_norm_sum: Annotated[float, Key("gradient_norms")] = 0.0
    clipped_count: Annotated[int, Key("clipped")] = 0
    seconds: Annotated[float, Key("seconds")] = 0.0

    def add_update(
        self, sums_by_pair: dict[str, LossSums], gradient_norm: float, is_clipped: bool, seconds: float
    ) -> None:
        for pair, sums in sums_by_pair.items():
            self.sums_by_pair[pair] = self.sums_by_pair.get(pair, LossSums()) + sums
        self.update_count += 1
        self.gradient_norm_sum += gradient_norm
        if is_clipped:
            self.clipped_count += 1
        self.seconds += seconds


@dataclass
class RunState:
    finetune: Annotated[bool, Key("finetune")] = False
    parent_fingerprint: Annotated[str, Key("origin")] = ""  # of the checkpoint that the run started from
    data_fingerprint: Annotated[str, Key("data")] = ""  # of the training data
    command_digest: Annotated[str, Key("command")] = ""  # of the flags of the latest launch
    pairs: Annotated[list[tuple[str, str]], Key("pairs")] = field(default_factory=list)
    domain: Annotated[str | None, Key("domain")] = None  # the domain whose adapters are trained
    frozen_adapters: Annotated[list[str], Key("frozen")] = field(default_factory=list)  # loaded with --adapters
    trained_adapters: Annotated[list[str], Key("trained_adapters")] = field(default_factory=list)
    # Whether the run predates format version 3, where any schedule flag disabled all --finetune optimization defaults.
    has_grouped_defaults: Annotated[bool, Key("has_grouped_defaults")] = False
    save_count: Annotated[int, Key("saves")] = 0  # excluding the baseline's save
    num_updates: Annotated[int, Key("num_updates")] = 0
    first_update: Annotated[int, Key("first_update")] = 0  # the learning-rate schedule's origin
    first_epoch: Annotated[int, Key("first_epoch")] = 1
    epoch: Annotated[int, Key("epoch")] = 1  # the current epoch, or the next one if `position` is 0
    position: Annotated[int, Key("position")] = 0  # the number of completed updates in the epoch's plan
    epoch_length: Annotated[int, Key("epoch_length")] = 0
    plan_key: Annotated[str, Key("plan")] = ""  # identifies the inputs of the epoch's plan
    best_score: Annotated[float | None, Key("best")] = None
    best_metric_key: Annotated[str, Key("best_of")] = ""  # the metric and validation set of `best_score`
    best_update: Annotated[int | None, Key("best_update")] = None
    # The score of the initial weights, or of the best checkpoint when `best_metric_key` changed.
    baseline_score: Annotated[float | None, Key("baseline")] = None
    baseline_update: Annotated[int, Key("baseline_update")] = 0
    validations_since_best: Annotated[int, Key("validations_since_best")] = 0
    # The files of --keep-best-checkpoints that share `best_metric_key`.
    ranked_checkpoints: Annotated[list[str], Key("ranked")] = field(default_factory=list)
    # Whether a signal aborted the validation that was scheduled after the last update.
    has_pending_validation: Annotated[bool, Key("owes_validation")] = False
    seconds: Annotated[float, Key("seconds")] = 0.0
    loss_scale: Annotated[LossScale | None, Key("loss_scale")] = None
    epoch_meters: Annotated[Meters, Key("epoch_meters")] = field(default_factory=Meters)
    interval_meters: Annotated[Meters, Key("interval_meters")] = field(default_factory=Meters)

    def reset_best(self) -> None:
        self.best_score, self.validations_since_best, self.ranked_checkpoints = None, 0, []
        self.best_update = self.baseline_score = None

    def rewind_epoch(self) -> None:
        self.position, self.epoch_meters, self.has_pending_validation = 0, Meters(), False

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "RunState":
        if stored := checkpoint.metadata.get("run"):
            return from_record(cls, stored)
        extra_state = checkpoint.content.get("extra_state") or {}
        iterator, history = extra_state.get("train_iterator") or {}, checkpoint.content.get("optimizer_history") or [{}]
        return cls(
            finetune=checkpoint.settings.get("finetune", False),
            has_grouped_defaults=True,
            num_updates=history[-1].get("num_updates", 0),
            epoch=iterator.get("epoch", 1),
            position=iterator.get("iterations_in_epoch", 0) // checkpoint.settings.get("update_freq", [1])[0],
            best_score=None if extra_state.get("best") is None else float(extra_state["best"]),
        )

    def encode_upstream_entries(self, criterion: str, update_freq: int, score: float | None) -> dict[str, Any]:
        """Return this state in upstream's checkpoint layout, for upstream and for scripts that read it."""
        criterion_name = f"{criterion.title().replace('_', '')}Criterion"
        history = {"criterion_name": criterion_name, "optimizer_name": "FairseqAdam", "num_updates": self.num_updates}
        iterator = {
            "version": 2,
            "epoch": self.epoch,
            "iterations_in_epoch": self.position * update_freq,
            "shuffle": True,
        }
        extra_state = {"train_iterator": iterator, "val_loss": score, "previous_training_time": self.seconds}
        return {
            "optimizer_history": [history | {"lr_scheduler_state": {"best": self.best_score}}],
            "extra_state": extra_state if self.best_score is None else extra_state | {"best": self.best_score},
        }
