"""The constants of `ops.beam_state`, in the form that kernels can read."""

import triton.language as tl

from fairseq.ops import beam_state
from fairseq.ops.beam_state import Counter, Setting

PAGE_SIZE = tl.constexpr(beam_state.PAGE_SIZE)
COUNTER_COUNT = tl.constexpr(beam_state.COUNTER_COUNT)
SETTING_COUNT = tl.constexpr(len(Setting))

POSITION = tl.constexpr(Counter.POSITION.value)
FINISHED_COUNT = tl.constexpr(Counter.FINISHED_COUNT.value)
IS_DONE = tl.constexpr(Counter.IS_DONE.value)
SOURCE_LENGTH = tl.constexpr(Counter.SOURCE_LENGTH.value)
MAX_POSITION = tl.constexpr(Counter.MAX_POSITION.value)
PREFIX_LENGTH = tl.constexpr(Counter.PREFIX_LENGTH.value)
MIN_LENGTH = tl.constexpr(Counter.MIN_LENGTH.value)
NBEST = tl.constexpr(Counter.NBEST.value)
TOKENS = tl.constexpr(Counter.TOKENS.value)

LENGTH_PENALTY = tl.constexpr(Setting.LENGTH_PENALTY.value)
UNK_PENALTY = tl.constexpr(Setting.UNK_PENALTY.value)
INVERSE_TEMPERATURE = tl.constexpr(Setting.INVERSE_TEMPERATURE.value)
THRESHOLD = tl.constexpr(Setting.THRESHOLD.value)
THRESHOLD_LENGTH = tl.constexpr(Setting.THRESHOLD_LENGTH.value)
