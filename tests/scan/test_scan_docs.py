"""The scan's examples in docs/api.md run as printed."""

import subprocess

from api_examples import ROOT, examples

from ggml_ssd import library_path


def test_python_examples(capsys):
    others = ("transformers", "decode_attention", "index_pages", "delta_rule")  # each has a test of its own
    for example in examples("python"):
        if not any(name in example for name in others):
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
