"""Log files and TensorBoard events on a full disk."""

import errno
import os

import pytest
from helpers import BILINGUAL, get_error_message, run_command, write_lines
from tensorboard.summary.writer.record_writer import RecordWriter


@pytest.mark.parametrize(("successful_write_count", "is_fatal"), [(0, True), (1, False), (3, False)])
def test_tensorboard_write_error_is_reported_once_and_is_fatal_only_at_startup(
    data, tmp_path, monkeypatch, successful_write_count, is_fatal
):
    remaining_write_count = successful_write_count

    def write_record(*_):
        nonlocal remaining_write_count
        if remaining_write_count == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        remaining_write_count -= 1

    monkeypatch.setattr(RecordWriter, "write", write_record)
    flags = f"{data} {BILINGUAL} --max-update 3 --log-interval 1 --save-dir {tmp_path}/run --tensorboard-logdir {tmp_path}/logs"
    message = get_error_message("train", flags) if is_fatal else run_command("train", flags).stderr
    assert message.count(f"--tensorboard-logdir {tmp_path}/logs: No space left on device") == 1
    assert (tmp_path / "run/checkpoint_last.pt").exists() == (not is_fatal)


def test_log_file_write_error_gives_one_warning(tmp_path):
    write_lines(tmp_path / "train.de", ["a"])
    flags = f"-s de --only-source --workers 1 --trainpref {tmp_path}/train --destdir {tmp_path}/bin"
    (warning,) = run_command("preprocess", flags, "--log-file /dev/full").stderr.splitlines()
    assert warning.endswith("cannot write to --log-file /dev/full: No space left on device")
