"""The learning rate and the limits of the two training stages, for any corpus size."""

import pytest

from fairseq.adaptation.plan import TrainingPlan
from fairseq.config.adaptation import AdaptTrainingConfig
from fairseq.config.command_table import TRAIN
from fairseq.optim.schedules import Schedule


def create_schedule(flags):
    config = TRAIN.convert_keywords({"data": "data-bin", **flags})
    return Schedule(config.schedule, config.stopping.max_update, first_update=0, first_epoch=1)


@pytest.mark.parametrize("pair_count", [20, 200, 5000, 10**5, 10**7])
def test_rate_decays_from_its_peak_to_zero_within_max_epoch(pair_count):
    plan = TrainingPlan.create(AdaptTrainingConfig(max_epoch=3, lr=0.004), pair_count, "transformer")
    constant_flags = plan.get_constant_stage_flags()
    decay_start = constant_flags["max_update"]
    decay_flags = plan.get_decay_stage_flags(decay_start)
    final_update = decay_flags["max_update"]
    assert create_schedule(constant_flags).get_learning_rate(decay_start, 1) == pytest.approx(0.004)
    assert create_schedule(decay_flags).get_learning_rate(decay_start, 1) == pytest.approx(0.004)
    assert create_schedule(decay_flags).get_learning_rate(final_update, 1) == 0
    assert 3 * plan.epoch_length - 2 <= final_update <= 3 * plan.epoch_length
