"""The types that the host's llama-quantize makes, in one command."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from importlib import resources

import pytest
from gguf import GGUFReader
from nemotron_variants import add_draft_head
from quantized_checkpoints import quantize
from small_checkpoints import TOKENS
from stock_llama import worst_kl

from ggml_ssd.cli import main
from ggml_ssd.commands import convert as command
from ggml_ssd.commands.convert import describe_host
from ggml_ssd.hosts import Host
from ssd_gguf.convert.llama_cpp import LlamaCpp
from ssd_gguf.convert.quantizer import QUANTIZER_TYPES
from ssd_gguf.convert.tensor_counts import count_tensor_types


def make_imatrix(host, model):
    path, text = model.with_suffix(".imatrix.gguf"), resources.files("ggml_ssd").joinpath("data/demo.txt")
    flags = ("-c", 128, "--chunks", 1, "-t", 1, "-ngl", 0, "--no-ppl")
    host.run("llama-imatrix", "-m", model, "-f", text, "-o", path, *flags, environment=host.environment())
    return path


def tensors_of(path):
    return {tensor.name: (tensor.tensor_type, tensor.data.tobytes()) for tensor in GGUFReader(path).tensors}


def test_it_gives_what_llama_quantize_gives(clean, converted, host, stock, tmp_path, capsys):
    checkpoint, results = clean("nemotron"), []
    unquantized = converted(checkpoint)
    (folder := tmp_path / "out").mkdir()
    for flags in ((), ("--imatrix", str(make_imatrix(host, unquantized)))):
        path, expected = folder / "model.gguf", tmp_path / "expected.gguf"
        arguments = [str(checkpoint.folder), "-o", str(path), "--type", "Q4_K_M", "--host", str(host.bin_dir)]
        assert main(["convert", *arguments, *flags, "--force", "--json"]) == 0
        summary = json.loads(capsys.readouterr().out)
        host.run("llama-quantize", *flags, unquantized, expected, "Q4_K_M", environment=host.environment())
        results.append(tensors_of(path))
        assert results[-1] == tensors_of(expected)
        assert (summary["path"], summary["bytes"]) == (str(path), path.stat().st_size)
        assert summary["tensor_types"].keys() == {kind.name for kind, _ in results[-1].values()} > {"F32", "Q5_0"}
        assert list(folder.iterdir()) == [path]
        assert worst_kl(checkpoint.logits, stock.logits(path, TOKENS)) < 0.2  # a wrong encoding gives about 1
    assert results[0] != results[1]


def test_the_types_are_counted_without_reading_the_vocabulary(clean, converted, host, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(GGUFReader, "_build_fields")  # it takes hundreds of megabytes for a real vocabulary
        path = converted(clean("granite-moe"), "q4_0", llama_cpp=describe_host(host))
    assert count_tensor_types(path) == Counter(kind.name for kind, _ in tensors_of(path).values())


def test_the_single_binary_quantizes(clean, converted, host, tmp_path, monkeypatch):
    for name, value in host.environment().items():
        monkeypatch.setenv(name, value)
    (program := tmp_path / "llama").write_text(
        f'#!/bin/sh\nLLAMA_APP_CMD=$1\nshift\nexec "{host.bin_dir}/llama-$LLAMA_APP_CMD" "$@"\n'
    )
    program.chmod(0o755)
    hosts = (Host.at(tmp_path), host)
    ours, expected = (converted(clean("mamba2"), "q4_0", llama_cpp=describe_host(each)) for each in hosts)
    assert ours.read_bytes() == expected.read_bytes()


def test_the_scales_of_a_quantized_checkpoint_are_applied_first(editable, converted, host):
    checkpoint = editable("nemotron-wide")
    plain = quantize(checkpoint, "modelopt-mixed")
    ours, expected = (converted(each, "q4_0", llama_cpp=describe_host(host)) for each in (checkpoint, plain))
    assert ours.read_bytes() == expected.read_bytes()


def test_the_draft_head_needs_no_importance_matrix(editable, converted, host):
    checkpoint = editable("nemotron-wide")
    add_draft_head(checkpoint)
    imatrix = make_imatrix(host, converted(checkpoint))
    path = converted(checkpoint, "iq2_xxs", llama_cpp=describe_host(host), imatrix=imatrix)
    types = {name: kind.name for name, (kind, _) in tensors_of(path).items()}
    # With rows this short, IQ2_XXS becomes IQ4_NL, and Q4_K becomes Q5_0.
    assert (types["blk.4.ffn_up_exps.weight"], types["blk.5.ffn_up_exps.weight"]) == ("IQ4_NL", "Q5_0")
    assert types["blk.5.nextn.enorm.weight"] == "F32"


def test_the_help_and_the_quantizer_have_every_type(host):
    usage = subprocess.run([host.tool("llama-quantize"), "--help"], env=host.environment(), capture_output=True).stdout
    assert set(QUANTIZER_TYPES) <= set(usage.decode().lower().split()) & set(command.__doc__.split())


def test_what_cannot_work_is_refused_before_the_weights_are_read(editable, clean, converted, refusal, host, tmp_path):
    checkpoint, llama_cpp = editable("mamba2"), describe_host(host)
    (checkpoint.folder / "model.safetensors").unlink()
    model = converted(clean("nemotron"))
    assert "needs llama-quantize" in refusal(checkpoint, "q4_k_m", llama_cpp=LlamaCpp(features=None))
    assert "needs --imatrix" in refusal(checkpoint, "iq2_xs", llama_cpp=llama_cpp)
    assert "--imatrix needs a --type" in refusal(checkpoint, "q8_0", llama_cpp=llama_cpp, imatrix=model)
    imatrix = make_imatrix(host, model)
    (cut := tmp_path / "cut.gguf").write_bytes(imatrix.read_bytes()[:-2000])
    for path, cause in {
        tmp_path / "absent": "is not a file",
        checkpoint.folder / "config.json": "not a file from llama-imatrix",
        model: "not a file from llama-imatrix",
        cut: "is damaged",
        imatrix: "is of another model",
        tmp_path / "output" / "model.gguf": "is the importance matrix",
    }.items():
        assert cause in refusal(checkpoint, "q4_k_m", llama_cpp=llama_cpp, imatrix=path)


@pytest.mark.parametrize("ending", ["failure", "SIGTERM", "SIGKILL"])
def test_a_quantizer_that_does_not_finish_leaves_nothing(ending, clean, tmp_path):
    (folder := tmp_path / "out").mkdir()
    tool, mark = tmp_path / "llama-quantize", tmp_path / "pid"
    rest = "echo 'error: no room' >&2; exit 1" if ending == "failure" else "exec sleep 60"
    tool.write_text(f'#!/bin/sh\necho half > "$2"\necho $$ > "$0.new"\nmv "$0.new" "$(dirname "$0")/pid"\n{rest}\n')
    tool.chmod(0o755)
    arguments = ["convert", str(clean("mamba2").folder), "-o", str(folder / "model.gguf"), "--host", str(tmp_path)]
    program = [sys.executable, "-m", "ggml_ssd", *arguments, "--type", "q4_0"]
    with subprocess.Popen(program, stderr=subprocess.PIPE, text=True) as process:
        while not mark.exists() and process.poll() is None:
            time.sleep(0.01)
        if ending != "failure":
            assert len(list(folder.iterdir())) == 2
            process.send_signal(getattr(signal, ending))
        said = process.communicate()[1]
    assert process.returncode == {"failure": 1, "SIGTERM": 128 + signal.SIGTERM, "SIGKILL": -signal.SIGKILL}[ending]
    assert ("llama-quantize failed: error: no room" in said) == (ending == "failure")
    if ending == "SIGKILL":  # nothing can clean up, so the next run does
        os.kill(int(mark.read_text()), signal.SIGKILL)
        assert main(arguments) == 0
        (folder / "model.gguf").unlink()
    else:
        assert not os.path.exists(f"/proc/{int(mark.read_text())}")
    assert not list(folder.iterdir())
