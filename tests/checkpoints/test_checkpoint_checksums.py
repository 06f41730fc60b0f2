"""Checksums detect corrupt checkpoints and adapter files."""

import shutil
import zipfile

import pytest
import torch
from helpers import get_error_message, invoke_command, load_checkpoint, load_weights
from model_file_support import LAST_CHECKPOINT, SEARCH_FLAGS, generate_hypotheses

from fairseq.errors import UserError
from fairseq.models.transformer import TransformerModel

BLOCK_SIZE = 4096


def copy_with_zeroed_block(source_path, output_path, offset):
    shutil.copy(source_path, output_path)
    with output_path.open("r+b") as stream:
        stream.seek(offset)
        stream.write(bytes(BLOCK_SIZE))
    return output_path


def test_zeroed_block_is_detected_or_does_not_affect_weights(adapted, tmp_path):
    expected = load_weights(adapted)
    exported = tmp_path / "exported.pt"
    rejected_count = 0
    for offset in range(0, adapted.stat().st_size - BLOCK_SIZE, 3 * BLOCK_SIZE):
        corrupt_checkpoint = copy_with_zeroed_block(adapted, tmp_path / "damaged.pt", offset)
        result = invoke_command("adapters", "export", corrupt_checkpoint, "-o", exported, "--overwrite")
        if result.status == 0:
            assert all(torch.equal(tensor, expected[name]) for name, tensor in load_weights(exported).items())
        else:
            assert "damaged.pt is damaged" in result.stderr
            rejected_count += 1
    assert rejected_count > 10


def test_every_checkpoint_reader_detects_corruption(data, adapted, tmp_path):
    with zipfile.ZipFile(adapted) as archive:
        tensor_records = [record for record in archive.infolist() if "/data/" in record.filename]

    (tmp_path / "run").mkdir()
    copy_with_zeroed_block(adapted, tmp_path / "run" / LAST_CHECKPOINT, tensor_records[-20].header_offset)
    assert "is damaged" in get_error_message("train", data, "--finetune --save-dir", tmp_path / "run")

    largest_record = max(tensor_records, key=lambda record: record.file_size)
    corrupt_checkpoint = copy_with_zeroed_block(
        adapted, tmp_path / "model.pt", largest_record.header_offset + BLOCK_SIZE
    )
    message = get_error_message(
        "average_checkpoints", "--inputs", adapted, corrupt_checkpoint, "--output", tmp_path / "average.pt"
    )
    assert "checksum mismatch" in message
    with pytest.raises(UserError, match="checksum mismatch"):
        TransformerModel.from_pretrained(corrupt_checkpoint)


def test_corrupt_adapter_file_is_rejected(data, adapted, domain_runs, tmp_path):
    adapter_file = domain_runs / "acme.safetensors"
    corrupt_file = copy_with_zeroed_block(adapter_file, tmp_path / "acme.safetensors", adapter_file.stat().st_size // 2)
    message = get_error_message("generate", data, SEARCH_FLAGS, "--path", adapted, "--adapters", corrupt_file)
    assert "checksum mismatch" in message


def test_checkpoint_without_checksums_loads(data, adapted, tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(load_checkpoint(adapted), tmp_path / "model.pt")
    assert generate_hypotheses(data, tmp_path / "model.pt") == generate_hypotheses(data, adapted)
