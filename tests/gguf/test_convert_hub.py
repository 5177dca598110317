"""A Hugging Face name as the source, through the real client and a cache or a hub that the test fills."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from quantized_checkpoints import quantize

from ssd_gguf.convert import convert
from ssd_gguf.errors import ModelError


@pytest.fixture
def publish(hub_cache):
    def run(name, folder):
        repository = hub_cache / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("a" * 40)

    return run


@pytest.mark.parametrize("source", ["someone/model", "https://huggingface.co/someone/model"])
def test_a_name_gives_what_its_folder_gives(source, editable, publish, converted, tmp_path):
    checkpoint = editable("nemotron")
    checkpoint.shard()
    publish("someone/model", checkpoint.folder)
    convert(source, tmp_path / "named.gguf", "f32")
    assert (tmp_path / "named.gguf").read_bytes() == converted(checkpoint).read_bytes()


def test_an_original_release_gets_the_neox_tokenizer(editable, clean, publish, converted):
    import torch

    checkpoint = editable("mamba2")
    checkpoint.remove_tokenizer()
    checkpoint.save_tensors(checkpoint.tensors() | {"backbone.embeddings.weight": torch.ones(50288, 64)})
    mixer = {"layer": "Mamba2", "headdim": 32, "d_state": 32}
    config = {"d_model": 64, "n_layer": 2, "vocab_size": 50277, "ssm_cfg": mixer, "pad_vocab_size_multiple": 16}
    (checkpoint.folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="pass --tokenizer with GPT-NeoX's"):
        converted(checkpoint)
    publish("EleutherAI/gpt-neox-20b", clean("mamba2").folder)
    assert converted(checkpoint).read_bytes() == converted(checkpoint, tokenizer=clean("mamba2").folder).read_bytes()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("nobody/nothing", "downloading it from Hugging Face failed"),
        ("./no/such", "neither a folder"),
        (__file__, "a file"),
        ("~no-such-user/model", "neither a folder"),
    ],
)
def test_a_source_that_is_not_there(source, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        convert(source, tmp_path / "out.gguf")


class Hub(BaseHTTPRequestHandler):
    """Serves one folder as every model, and notes the files that are fetched whole."""

    def do_GET(self):
        route, files = urlsplit(self.path).path, {path.name: path.read_bytes() for path in self.server.folder.iterdir()}
        if "/tree/" in route:
            entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": "b" * 40} for name in files]
            return self.answer(200, json.dumps(entries).encode())
        if route.startswith("/api/"):
            info = {"id": "someone/model", "sha": "a" * 40, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, json.dumps(info).encode())
        name = route.rpartition("/")[2]
        if span := self.headers["range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            return self.answer(206, files[name][first : last + 1])
        if self.command == "GET":
            self.server.fetched.append(name)
        return self.answer(200, files[name])

    do_HEAD = do_GET

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def from_hub(tmp_path):
    """Converts a checkpoint from a hub on loopback. Returns the process, and the weight files that it downloaded."""

    def run(checkpoint):
        with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
            server.folder, server.fetched = checkpoint.folder, []
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(tmp_path / "home"),
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "no_proxy": "127.0.0.1",
            }
            command = [sys.executable, "-m", "ggml_ssd", "convert", "someone/model", "-o", tmp_path / "hub.gguf"]
            try:
                done = subprocess.run([*command, "--type", "f32"], env=environment, capture_output=True, text=True)
            finally:
                server.shutdown()
        return done, sorted(name for name in server.fetched if name.endswith((".safetensors", ".bin")))

    return run


def test_only_the_weights_that_are_used_are_downloaded(editable, clean, from_hub, converted, tmp_path):
    checkpoint = editable("mamba2")
    shards = [path.name for path in checkpoint.shard("100KB")]
    (checkpoint.folder / "consolidated.safetensors").write_bytes(b"another copy")
    done, fetched = from_hub(checkpoint)
    assert (done.returncode, fetched) == (0, shards), done.stderr
    assert "left out: consolidated.safetensors" in done.stderr
    assert (tmp_path / "hub.gguf").read_bytes() == converted(clean("mamba2")).read_bytes()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("shape", "but the config implies"),
        ("scale", "is not NVFP4"),
        ("shard", "missing the shard"),
        ("difference", "--inexact"),
    ],
)
def test_a_refusal_comes_before_the_download(fault, cause, editable, from_hub):
    checkpoint = editable("nemotron")
    if fault == "shape":
        checkpoint.shard()
        checkpoint.edit(intermediate_size=128)
    elif fault == "difference":
        checkpoint.edit(time_step_limit=[0, 1])
    elif fault == "scale":
        quantize(checkpoint, "modelopt-nvfp4")
        checkpoint.save_tensors({key: value for key, value in checkpoint.tensors().items() if "scale_2" not in key})
    else:
        checkpoint.shard()[-1].unlink()
    done, fetched = from_hub(checkpoint)
    assert (done.returncode, fetched) == (1, [])
    assert cause in done.stderr
