"""Detection of carriage-return line endings and compression in text files and pipes."""

import bz2
import gzip
import lzma
import os

import pytest
from helpers import get_error_message, run_command, write_lines

from fairseq.data.data_bin import DataBin
from fairseq.errors import UserError
from fairseq.utils.text_files import decode_lines


def get_preprocess_flags(directory):
    return f"-s de --only-source --workers 1 --trainpref {directory}/train --destdir {directory}/bin"


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"a\rb\n", "line 1: there are carriage returns"),
        (b"a\rb\rc\r\n", "line 1: there are carriage returns"),
        (b"a\rb\rc\n\n", "line 1: there are carriage returns"),
        (b"a\n" * 99 + b"b\r" * 20 + b"c\n" * 9, "line 100: there are carriage returns"),
        (b"a\r" * (1 << 20) + b"\n", "line 1: there are carriage returns"),
        (gzip.compress(b"a\n"), "is compressed (gzip)"),
        (bz2.compress(b"a\n"), "is compressed (bzip2)"),
        (lzma.compress(b"a\n"), "is compressed (xz)"),
    ],
    ids=range(8),
)
def test_error_names_unsupported_format(tmp_path, content, expected_message):
    flags = get_preprocess_flags(tmp_path)
    corpus = tmp_path / "train.de"
    corpus.write_bytes(content)
    assert expected_message in get_error_message("preprocess", flags)
    assert expected_message in get_error_message("score", "--sys", corpus, "--ref", corpus)

    write_lines(corpus, ["a"])
    (tmp_path / "codes").write_bytes(content)
    assert expected_message in get_error_message("preprocess", flags, "--bpe-codes", tmp_path / "codes")


def test_carriage_return_does_not_block_open_pipe_and_is_rejected_after_close():
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor, "rb") as reader:
        lines = decode_lines(reader, "pipe")
        with open(write_descriptor, "wb", buffering=0) as writer:
            writer.write(b"a\rb\n")
            assert next(lines) == "a\rb"
            writer.write(b"c\rd\re\n")
        with pytest.raises(UserError, match="line 2: there are carriage returns"):
            next(lines)


def test_reference_text_in_data_bin_may_contain_carriage_returns(tmp_path):
    write_lines(tmp_path / "train.de", ["a b"])
    run_command("preprocess", get_preprocess_flags(tmp_path), "--testpref", tmp_path / "train")
    (text_path,) = (tmp_path / "bin").glob("test.*.txt")
    text_path.write_bytes(b"a\rb\n")
    assert DataBin.open(tmp_path / "bin").read_original_lines(text_path.with_suffix(""), 1)[0] == ["a\rb"]
