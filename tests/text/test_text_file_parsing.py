"""Line decoding and dictionary files, on seeded random input."""

import io
import random

from fairseq.errors import UserError
from fairseq.text.dictionary import Dictionary
from fairseq.utils.text_files import decode_lines


def test_lines_round_trip_with_any_line_ending_and_bom():
    rng = random.Random(0)
    characters = "aß \t\r\x0b\x85\u2028\u200c"
    for _ in range(300):
        lines = ["".join(rng.choices(characters, k=rng.randrange(6))) + "." for _ in range(3)]
        line_ending = rng.choice(["\n", "\r\n"])
        bom = rng.choice(["", "\ufeff"])
        content = bom + line_ending.join(lines) + rng.choice(["", line_ending])
        assert list(decode_lines(io.BytesIO(content.encode()), "text")) == lines


def test_random_dictionary_file_is_rejected_or_round_trips(tmp_path):
    rng = random.Random(0)
    fragments = ["a", "b", "é", "1", "7", "²", "-", " ", " ", "\t", " 3\n", " 4\n", "\r\n", " #fairseq:overwrite\n"]
    loaded_count = 0
    for _ in range(500):
        content = "".join(rng.choices(fragments, k=rng.randrange(7)))
        (tmp_path / "dict").write_bytes(content.encode())
        try:
            dictionary = Dictionary.load(tmp_path / "dict")
        except UserError:
            continue
        dictionary.save(tmp_path / "saved")
        assert Dictionary.load(tmp_path / "saved") == dictionary
        loaded_count += 1
    assert loaded_count > 20
