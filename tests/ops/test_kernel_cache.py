"""The on-disk cache of compiled CPU kernels tolerates corrupt and unwritable files."""

import numba
import pytest

from fairseq.ops.cpu.kernels.cache import KernelCache


def increment(value):
    return value + 1


def assert_cached_call(*, expect_hit):
    """Call `increment` through a new dispatcher, and check its result and whether it was loaded from the cache."""
    function = numba.njit(increment)
    function._cache = KernelCache(increment)
    assert function(1) == 2
    assert bool(function.stats.cache_hits) == expect_hit


def clear_file(path):
    path.write_bytes(b"")


def zero_machine_code(path):
    content = bytearray(path.read_bytes())
    start = content.index(b"\x7fELF") + 64
    content[start : start + 64] = bytes(64)
    path.write_bytes(content)


def replace_with_directory(path):
    path.unlink()
    path.mkdir()


@pytest.mark.parametrize(
    ("pattern", "corrupt_file", "is_repaired"),
    [
        pytest.param("*.nbi", clear_file, True, id="empty index"),
        pytest.param("*.nbc", clear_file, True, id="empty data"),
        pytest.param("*.nbc", zero_machine_code, True, id="corrupt code"),
        pytest.param("*.nbi", replace_with_directory, False, id="unwritable index"),
        pytest.param("*.nbc", replace_with_directory, False, id="unwritable data"),
    ],
)
def test_corrupt_cache_file_is_cache_miss(tmp_path, monkeypatch, pattern, corrupt_file, is_repaired):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert_cached_call(expect_hit=False)
    assert_cached_call(expect_hit=True)
    (cache_file,) = tmp_path.rglob(pattern)
    corrupt_file(cache_file)
    assert_cached_call(expect_hit=False)
    assert_cached_call(expect_hit=is_repaired)
