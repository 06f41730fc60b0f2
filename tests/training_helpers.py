"""Flags, checkpoint readers and assertions that the training and adapter tests share."""

import os

from helpers import BILINGUAL, MULTILINGUAL, have_same_bits, load_checkpoint, load_weights

BEST_CHECKPOINT = "checkpoint_best.pt"
LAST_CHECKPOINT = "checkpoint_last.pt"

# 4 updates per epoch on the `data` fixture.
SHORT_EPOCHS = f"{BILINGUAL} --max-tokens 9000 --batch-size 100 --required-batch-size-multiple 1"
FINETUNE = f"{MULTILINGUAL} --finetune --adapter-latent-size 16"
# 2 updates per epoch on the `client_data` fixture.
CLIENT_FLAGS = """--lang-pairs de-en --fp32 --dropout 0 --batch-size 20 --required-batch-size-multiple 1
    --warmup-updates 0 --log-format json --no-epoch-checkpoints"""

# A layer norm and two projections with biases, at embedding dimension 32 and latent size 16.
ADAPTER_PARAMETER_COUNT = 2 * 32 + 2 * 32 * 16 + 16 + 32


def list_checkpoint_labels(directory):
    """Return the sorted file names without `checkpoint` and `.pt`, such as `3` and `_best`."""
    return sorted(name.removeprefix("checkpoint").removesuffix(".pt") for name in os.listdir(directory))


def load_best_score(path):
    return load_checkpoint(path)["extra_state"]["best"]


def load_update_count(path):
    return load_checkpoint(path)["optimizer_history"][-1]["num_updates"]


def load_adapter_weights(path):
    return {name: tensor for name, tensor in load_weights(path).items() if ".adapters." in name}


def find_changed_weights(before, after):
    """Return the names in the state dict `before` whose tensors differ bitwise in `after`."""
    return [name for name, tensor in before.items() if not have_same_bits(tensor, after[name])]


def assert_only_adapters_added(parent_path, adapted_path):
    before, after = load_weights(parent_path), load_weights(adapted_path)
    assert find_changed_weights(before, after) == []
    assert all(".adapters." in name for name in after.keys() - before.keys())
