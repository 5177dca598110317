"""The direction of imports, read from the source. Those inside functions, and those only for types, count too."""

import ast
import graphlib
import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from ggml_ssd.ops.registry import SPECS

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src" / "ggml_ssd"
OPS = {home.partition(".")[0] for home in SPECS.values()}
FOLDERS = {f"ops.{folder}" for folder in OPS}
USERS_OF_OPS = {"commands", "tune", "ops"}  # the last is the public names and the list; all else is neutral


def imports_of(path):
    """What a file takes from the package, as paths within it that may end in a name."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not (getattr(node, "level", 0) and path.is_relative_to(SOURCE)), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (name.removeprefix("ggml_ssd.") for name in names if name.startswith("ggml_ssd."))


def package_of(dotted):
    """Each op is a package of its own, and so is each module at the top."""
    parts = dotted.split(".")
    return ".".join(parts[:2]) if ".".join(parts[:2]) in FOLDERS else parts[0]


@pytest.fixture(scope="module")
def graph():
    """The packages that each one imports. Every import passes through the top __init__, so it is no part of this."""
    edges = defaultdict(set)
    for path in set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py"}:
        package = package_of(".".join(path.relative_to(SOURCE).with_suffix("").parts))
        edges[package] |= set(map(package_of, imports_of(path))) - {package, "__path__"}
    return dict(edges)


def test_no_package_is_in_a_cycle(graph):
    """`ops` imports the ops, so this also keeps them from importing it."""
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("interop") < order.index("spec") < order.index("bench") < order.index("ops.mamba2")
    assert set(order) == set(graph), "a name is imported from the top of the package, and not from its home"


def test_neutral_packages_import_no_op(graph):
    neutral = set(graph) - FOLDERS - USERS_OF_OPS
    assert {"bench", "check", "spec", "ggml", "interop", "precision"} <= neutral
    assert {name: found for name in neutral if (found := graph[name] & (FOLDERS | {"ops"}))} == {}


def test_ops_import_only_neutral_packages(graph):
    assert {name: found for name in FOLDERS if (found := graph[name] & (FOLDERS | USERS_OF_OPS))} == {}


def test_the_list_has_every_folder():
    assert {path.parent.name for path in SOURCE.glob("ops/*/__init__.py")} == OPS


def test_the_manuals_benchmark_is_a_file_and_a_line(tmp_path, host):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/backend.md").read_text(), re.DOTALL)
    (tmp_path / "toy.py").write_text(example)
    program = f"""
import sys
from ggml_ssd import cli, ops
from ggml_ssd.ops import registry
from ggml_ssd.spec import Card
ops.__path__.append({str(tmp_path)!r})
registry.SPECS["square"] = "toy:SquareSpec"
card = Card("", 90)
assert [case.name for job in registry.specs()["square"].jobs_on(card) for case in job.cases] == ["ragged"]
assert registry.trials(card)[-1].settings == {{"GGML_SSD_SQUARE": "on"}}
sys.exit(cli.main())
"""

    def bench(*arguments):
        return subprocess.run([sys.executable, "-c", program, "bench", *arguments], capture_output=True, text=True)

    done = bench("--square", "--device", "cpu", "--host", host.bin_dir, "--threads", "1", "--json")
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)["rows"]
    stock, ours = row["cells"].values()
    assert (row["label"], stock["us"] > 0, "declined" in ours["detail"]) == ("4096, 16 tokens", True, True)
    assert "--square --tokens 512\n  --shapes takes COLUMNS (default: 4096)\n" in bench("--help").stdout
    refused = bench("--square", "--types", "q4_0").stderr
    assert "--types needs --projection or --skinny or --experts or --skinny-experts" in refused
