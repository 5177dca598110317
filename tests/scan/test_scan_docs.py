"""The examples of docs/api.md run as printed."""

import re
import subprocess
from pathlib import Path

from ggml_ssd import library_path

ROOT = Path(__file__).parents[2]


def examples(language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)


def test_python_examples(capsys):
    for example in examples("python"):
        exec(example, {})
    scanned, planned = capsys.readouterr().out.splitlines()
    assert scanned == "(300, 8, 80) (2, 8, 80, 128) cpu"
    assert planned.startswith("fused")


def test_c_example(tmp_path):
    (source,) = examples("c")
    program, folder = tmp_path / "example", library_path().parent
    flags = ["-Wall", "-Werror", f"-I{ROOT}/ggml/include", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lggml-ssd"]
    subprocess.run(["cc", "-xc", "-", "-o", program, *flags], input=source, text=True, check=True)
    assert subprocess.check_output(program, text=True) == "20 40 60\n"
