"""Upstream's flags that are not implemented. Those that cannot change a result are accepted, and the rest refused."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fairseq.errors import SCOPE, format_list

# These select upstream's implementation details, and cannot change a result.
# The last two lines of each list are NLLB's and AB-Net's.
IGNORED_WITH_VALUE = """
    --ddp-backend --ddp-comm-hook --bucket-cap-mb --num-workers --data-buffer-size --empty-cache-freq
    --all-gather-list-size --required-seq-len-multiple --num-batch-buckets --left-pad-source --left-pad-target
    --dataset-impl --fixed-validation-seed --fp16-scale-tolerance --threshold-loss-scale --amp-batch-retries
    --amp-init-scale --amp-scale-window --zero-sharding
    --plasma-path --min-params-to-wrap --eval-bleu-detok-args --pooler-activation-fn --pooler-dropout
    --replication-count
    --top-layer-adapter --word_mask --word_mask_keep_rand --encoder-ratio --bert-ratio
""".split()
IGNORED_SWITCHES = """
    --find-unused-parameters --gradient-as-bucket-view --fast-stat-sync --broadcast-buffers --fix-batches-to-gpus
    --fp16-no-flatten-grads --fp16-adam-stats --use-old-adam --on-cpu-convert-precision --use-plasma-view
    --reset-logging --no-beamable-mm --no-early-stop --ignore-unused-valid-subsets --load-checkpoint-on-all-dp-ranks
    --write-checkpoints-asynchronously --save-async --offload-activations
    --enable-lang-ids --enable-reservsed-directions-shared-datasets
    --use-local-shard-size --enable-m2m-validation --pad-to-fixed-length --symlink-best-and-last-checkpoints
    --use-adapter-bert --decode_use_adapter --finetune-bert --change-ratio
""".split()

# Features that are absent. Their flags are accepted with the value that turns them off.
OFF_VALUES = {
    "--encoder-layerdrop": "0",
    "--decoder-layerdrop": "0",
    "--quant-noise-pq": "0",
    "--quant-noise-scalar": "0",
    "--ignore-prefix-size": "0",
    "--curriculum": "0",
    "--model-parallel-size": "1",
    "--checkpoint-shard-count": "1",
    "--diverse-beam-groups": "-1",
    "--diversity-rate": "-1",
    "--lm-weight": "0",
    "--langtoks-specs": "main",
    "--model-overrides": "{}",
    "--optimizer-overrides": "{}",
}

_NOT_GOALS = {"--tpu", "--config-dir", "--config-name", "--config-yaml", "--tokens-per-sample"}


def get_ignored_flags() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each flag with its settings for argparse."""
    for name in (*IGNORED_WITH_VALUE, *OFF_VALUES):
        yield name, {"action": "append"}
    for name in IGNORED_SWITCHES:
        yield name, {"action": "append_const", "const": ""}


def find_enabled_features(texts_by_flag: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Yield a message for each flag of `OFF_VALUES` whose last value turns its feature on."""
    for name, off_value in OFF_VALUES.items():
        if texts_by_flag.get(name, [off_value])[-1] not in (off_value, f"{off_value}.0"):
            yield f"{name}: not supported, except with the value {off_value}"


def explain_refusals(names: Sequence[str], known_names: Sequence[str]) -> Iterator[str]:
    """Yield messages that cover all the unknown flags in `names`."""
    unexplained_names = []
    for name in names:
        if name == "--revision":
            yield f"{name} is not supported: append the revision to the hub name, as in owner/model@v1.0"
        elif name not in _NOT_GOALS and (matches := difflib.get_close_matches(name, known_names, 1, cutoff=0.85)):
            yield f"{name} is not supported by this command (did you mean {matches[0]}?)"
        else:
            unexplained_names.append(name)
    if unexplained_names:
        subject = f"{format_list(unexplained_names)} {'is' if len(unexplained_names) == 1 else 'are'}"
        yield f"{subject} not supported" + (f". {SCOPE}" if _NOT_GOALS & set(names) else " by this command; see --help")
