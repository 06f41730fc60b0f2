"""Flags and assertions that the comparisons with upstream fairseq share."""

SMALL_MODEL_FLAGS = """--encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 32 --decoder-embed-dim 32
    --encoder-ffn-embed-dim 32 --decoder-ffn-embed-dim 32 --encoder-attention-heads 2 --decoder-attention-heads 2"""
COMMON_TRAIN_FLAGS = "--optimizer adam --dropout 0 --log-format json --num-workers 0 --no-epoch-checkpoints"


def assert_identical_files(expected_paths, actual_directory):
    """Assert that `actual_directory` has a byte-identical copy of every file in `expected_paths`."""
    mismatched_names = [
        path.name for path in expected_paths if path.read_bytes() != (actual_directory / path.name).read_bytes()
    ]
    assert not mismatched_names, f"these files differ: {mismatched_names}"
