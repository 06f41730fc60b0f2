import pytest

pytest.register_assert_rewrite("cpu_matmul_checks")
