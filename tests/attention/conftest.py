"""The helpers' assertions explain themselves as a test's do."""

import pytest

pytest.register_assert_rewrite("attention_harness", "attention_graphs")
