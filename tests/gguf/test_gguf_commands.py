"""`convert` and `synth` as processes: their output, their memory, and how they end."""

import json
import math
import os
import resource
import signal
import stat
import subprocess
import sys
import time

import pytest
from small_tokenizers import sentencepiece_model

from ssd_gguf.convert.families import read_recipe
from ssd_gguf.convert.report import Report
from ssd_gguf.convert.source import open_source
from ssd_gguf.layout import tensors_of
from ssd_gguf.staging import replacing, scratch_file

# Runs the command line with some modules hidden, and reports the process's peak memory in KiB.
_MAIN = """
import re, sys
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
from ggml_ssd.cli import main
status = main(sys.argv[2:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)
sys.exit(status)
"""


def command(*arguments, hidden="torch transformers safetensors"):
    return [sys.executable, "-c", _MAIN, hidden, *map(str, arguments)]


def run(*arguments, status=0, preexec_fn=None, **options):
    done = subprocess.run(command(*arguments, **options), capture_output=True, text=True, preexec_fn=preexec_fn)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    done.peak_bytes = int(done.stderr.split()[-1]) * 1024
    return done


def test_safetensors_need_neither_pytorch_nor_transformers(editable, tmp_path):
    checkpoint = editable("nemotron")
    checkpoint.edit(time_step_limit=[0, 1])
    arguments = ("convert", checkpoint.folder, "-o", tmp_path / "out.gguf", "--type", "Q8_0", "--name", "Mine")
    done = run(*arguments, "--json", "--inexact")
    summary = json.loads(done.stdout)
    assert summary["name"] == "Mine"
    assert summary["parameters"] == sum(tensor.numel() for tensor in checkpoint.tensors().values())
    assert summary["bytes"] == (tmp_path / "out.gguf").stat().st_size
    assert summary["tensor_types"].keys() == {"F32", "Q8_0"}
    assert "time_step_limit" in summary["differences"][0]
    assert f"ggml-ssd: warning: unlike the checkpoint: {summary['differences'][0]}\n" in done.stderr


@pytest.fixture(params=["convert", "synth"])
def writer(request, clean):
    return ("convert", clean("mamba2").folder) if request.param == "convert" else ("synth", "tiny")


def test_a_file_is_replaced_only_with_force(writer, tmp_path):
    path = tmp_path / "out.gguf"
    path.write_text("mine")
    assert "--force" in run(*writer, "-o", path, status=1).stderr
    assert path.read_text() == "mine"
    run(*writer, "-o", path, "--force")
    assert path.read_bytes().startswith(b"GGUF")


@pytest.mark.parametrize("mode", [0o600, 0o440, 0o664], ids=oct)
def test_a_replaced_file_keeps_its_permissions(mode, writer, tmp_path):
    path = tmp_path / "out.gguf"
    path.write_text("mine")
    path.chmod(mode)
    os.utime(path, (0, 0))
    run(*writer, "-o", path, "--force")
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert path.stat().st_mtime > 0


def test_what_is_written_in_a_private_files_stead_is_private(tmp_path):
    (path := tmp_path / "out.gguf").touch(0o600)
    with replacing(path) as staged, scratch_file(path, unquantized=True) as first:
        assert [stat.S_IMODE(each.stat().st_mode) for each in (staged, first)] == [0o600, 0o600]


def test_bad_arguments_are_named(writer, tmp_path):
    assert "unknown type 'q9'" in run(*writer, "-o", tmp_path / "out.gguf", "--type", "q9", status=1).stderr
    assert "does not exist" in run(*writer, "-o", tmp_path / "no" / "out.gguf", status=1).stderr
    assert "not a regular file" in run(*writer, "-o", tmp_path, "--force", status=1).stderr
    assert not list(tmp_path.iterdir())


def test_a_huge_vocab_size_is_refused_before_it_costs_memory(editable, tmp_path, monkeypatch):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))

    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # each thread's buffer counts
    checkpoint = editable("mamba2")
    checkpoint.edit(vocab_size=2_000_000_000)
    done = run("convert", checkpoint.folder, "-o", tmp_path / "out.gguf", status=1, preexec_fn=limit_memory)
    assert "vocab_size is 2,000,000,000, and the limit" in done.stderr


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_an_ascii_locale_gives_the_same_file(weights, editable, converted, tmp_path, monkeypatch):
    checkpoint = editable("codestral")  # its folder's name is not ASCII
    checkpoint.remove_tokenizer()
    (checkpoint.folder / "tokenizer.model").write_bytes(sentencepiece_model())
    checkpoint.save_tensors(checkpoint.tensors(), weights)
    expected = converted(checkpoint, name="Café")
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    path = tmp_path / "é.gguf"
    done = run("convert", checkpoint.folder, "-o", path, "--type", "f32", "--name", "Café", hidden="transformers")
    assert done.stdout.startswith(f"{path}: Café, ")
    assert path.read_bytes() == expected.read_bytes()


def test_a_failed_write_leaves_nothing(writer, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    done = run(*writer, "-o", tmp_path / "out.gguf", status=1, preexec_fn=limit_file_size)
    assert "out.gguf: File too large" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_write_leaves_nothing(number, tmp_path):
    def listen():
        signal.signal(number, signal.SIG_DFL)  # a background job inherits some as ignored

    arguments = command("synth", "mamba2-2.7b", "-o", tmp_path / "out.gguf")
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, preexec_fn=listen) as process:
        while not list(tmp_path.iterdir()) and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(number)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 128 + number
    assert not list(tmp_path.iterdir())


def test_synth_streams(tmp_path, measured):
    done = run("synth", "mamba2-2.7b", "-o", tmp_path / "out.gguf", "--json")
    (tmp_path / "out.gguf").unlink()
    measured(f"{done.peak_bytes / 1e6:.0f} MB at most")
    assert done.peak_bytes < json.loads(done.stdout)["bytes"] / 5


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_convert_streams(name, editable, tmp_path, measured):
    import torch

    checkpoint = editable("mamba2")
    checkpoint.edit(hidden_size=2048, num_heads=128, num_hidden_layers=24)
    recipe = read_recipe(open_source(checkpoint.folder), Report())
    shapes = {"embeddings.weight": (recipe.spec.n_vocab, 2048), "norm_f.weight": (2048,)}
    for tensor in tensors_of(recipe.spec):
        if tensor.layer is not None:
            shape = (tensor.size,) if tensor.role == "ssm_norm.weight" else tensor.shape
            shapes[f"layers.{tensor.layer}.{recipe.names[tensor.role]}"] = shape
    checkpoint.save_tensors({key: torch.zeros(shape, dtype=torch.bfloat16) for key, shape in shapes.items()}, name)
    largest = 2 * max(map(math.prod, shapes.values()))
    limit = 1e9 + 2 * largest
    assert (checkpoint.folder / name).stat().st_size > limit

    done = run("convert", checkpoint.folder, "-o", tmp_path / "out.gguf", hidden="transformers")
    for path in (tmp_path / "out.gguf", checkpoint.folder / name):
        path.unlink()
    measured(f"{done.peak_bytes / 1e6:.0f} MB at most")
    assert done.peak_bytes < limit
