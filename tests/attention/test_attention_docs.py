"""The examples of docs/attention.md run as printed."""

import re
from pathlib import Path

import pytest

OP, PLAN = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/attention.md").read_text(), re.DOTALL)


def test_the_plan_example(capsys):
    exec(PLAN, {})
    assert capsys.readouterr().out == PLAN.rpartition("# ")[2]


@pytest.mark.gpu
def test_the_op_example(capsys):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    exec(OP, names := {})
    assert capsys.readouterr().out.startswith("(2, 1, 40, 128) split-kv")
    assert names["result"].out.isfinite().all()
