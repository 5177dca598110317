"""Runs a GGUF file's tokenizer in a host's libllama, as not every host has llama-tokenize.

That happens in a child process, which runs this file: the host's libraries cannot be unloaded, and may crash.
"""

import ctypes
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ggml_ssd.hosts.host import Host

_READY = "ready"


class _ModelParams(ctypes.Structure):
    """Room for any build's llama_model_params. All have the list of devices first."""

    _fields_ = (("devices", ctypes.c_void_p), ("rest", ctypes.c_byte * 504))


def run_tokenizer(host: "Host", model: Path, texts: Sequence[str]) -> tuple[list[list[int]], list[int]] | None:
    """The ids of each text, with special tokens added and parsed, and the tokens that end a generation.

    None if the host fails on this file. It raises OSError if the host's libraries do not load at all.
    """
    libraries = filter(None, map(host.library, ("libggml-base.so", "libggml.so", "libllama.so")))
    command = [sys.executable, "-I", __file__, str(model), str(host.bin_dir), *map(str, libraries)]
    environment = host.environment() | {"CUDA_VISIBLE_DEVICES": "", "GGML_DISABLE_VULKAN": "1"}
    child = subprocess.run(
        command, input=json.dumps(texts), env=environment, capture_output=True, encoding="utf-8", errors="replace"
    )
    lines = child.stdout.splitlines()
    if _READY not in lines:
        raise OSError(child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}")
    if child.returncode:
        return None
    ids, ends = json.loads(lines[-1])
    return ids, ends


def _main(model_path: str, bin_dir: str, *libraries: str) -> None:
    *_, llama = map(ctypes.CDLL, libraries)  # in this order, as libllama may have no run path to the others
    llama.ggml_backend_load_all_from_path(os.fsencode(bin_dir))  # where the CPU backend is a plug-in
    if not llama.ggml_backend_dev_count():
        llama.ggml_backend_load_all()
    llama.llama_model_default_params.restype = _ModelParams
    llama.llama_model_load_from_file.restype = llama.llama_model_get_vocab.restype = ctypes.c_void_p
    llama.llama_vocab_is_eog.restype = ctypes.c_bool
    params, no_devices = llama.llama_model_default_params(), ctypes.c_void_p()
    params.devices = ctypes.addressof(no_devices)
    print(_READY, flush=True)

    if not (model := llama.llama_model_load_from_file(os.fsencode(model_path), params)):
        sys.exit(1)
    vocab = ctypes.c_void_p(llama.llama_model_get_vocab(ctypes.c_void_p(model)))

    def tokenize(text: bytes) -> list[int]:
        ids = (ctypes.c_int32 * (4 * len(text) + 8))()  # SentencePiece may spell a space in three bytes
        return list(ids[: llama.llama_tokenize(vocab, text, len(text), ids, len(ids), True, True)])

    ends = [n for n in range(llama.llama_vocab_n_tokens(vocab)) if llama.llama_vocab_is_eog(vocab, n)]
    print(json.dumps([[tokenize(text.encode()) for text in json.load(sys.stdin)], ends]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
