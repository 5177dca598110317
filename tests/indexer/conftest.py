import pytest

pytest.register_assert_rewrite("indexer_harness")
