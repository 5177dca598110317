"""The direction of includes in ggml/src, and what each layer may touch."""

import re
from pathlib import Path

import pytest

from ggml_ssd.ops.registry import SPECS

SOURCE = Path(__file__).parents[2] / "ggml" / "src"
FILES = {path.relative_to(SOURCE): path.read_text() for path in SOURCE.rglob("*.*")}
# A rule has its op's folder, or a folder in that. Attention's two are named for their op in the lists.
NAMES = {"decode": "attention", "prefill": "prefill_attention"}
RULES = sorted(NAMES.get(path.parent.name, path.parent.name) for path in FILES if path.name == "rule.cpp")

# The core reaches the ops through graph/rules.cpp alone, which declares their rules and includes nothing of theirs.
MAY_INCLUDE = {
    "host": {"uploads", "graph", "runtime"},
    "uploads": {"runtime"},
    "graph": {"matmul", "recurrent", "weights", "runtime"},
    "ops": {"graph", "matmul", "recurrent", "weights", "arch", "runtime"},
    "matmul": {"weights", "arch", "runtime"},
    "recurrent": {"arch", "runtime"},
    "weights": {"arch", "runtime"},
    "arch": {"runtime"},
    "runtime": set(),
}


def includes_of(path):
    return [Path(name) for name in re.findall(r'#include "(\S+/\S+)"', FILES[path])]


def holding(pattern):
    return sorted(str(path) for path, text in FILES.items() if re.search(pattern, re.sub("//.*", "", text)))


@pytest.mark.parametrize("layer", MAY_INCLUDE)
def test_includes_point_one_way(layer):
    assert {path.parts[0] for path in FILES} == set(MAY_INCLUDE)
    found = {(str(path), other) for path in FILES if path.parts[0] == layer for other in includes_of(path)}
    assert found
    assert [pair for pair in found if pair[1].parts[0] not in {layer, *MAY_INCLUDE[layer]}] == []


def test_no_op_includes_another():
    within_ops = [(path, other) for path in FILES for other in includes_of(path) if other.parts[0] == "ops"]
    assert within_ops
    assert [(path, other) for path, other in within_ops if other.parts[:2] != path.parts[:2]] == []


def test_plans_and_kernels_know_no_graph_and_read_no_setting():
    pure = [path for path in FILES if re.search("plan|gain|crossovers|layouts|problem|/cuda/", str(path))]
    assert len(pure) > 40
    for path in pure:
        assert not [other for other in includes_of(path) if other.parts[0] == "graph" or other.stem == "settings"], path
        assert "tuning_record(" not in FILES[path], path


def test_each_fact_has_one_home():
    assert holding(r"getenv") == ["runtime/settings.cpp"]
    assert holding(r"\b(TURING|AMPERE|ADA|HOPPER)\b") == ["runtime/card.h"]
    assert all(name.startswith("arch/ptx/") for name in holding(r"\basm\b"))


def test_the_lists_have_every_op():
    assert sorted(re.findall(r"^    X\((\w+)\)", FILES[Path("graph/rules.cpp")], re.MULTILINE)) == RULES
    assert sorted(name.replace("-", "_") for name in SPECS) == RULES
    assert {home.partition(".")[0] for home in SPECS.values()} == {path.name for path in (SOURCE / "ops").iterdir()}
