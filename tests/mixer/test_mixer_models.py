"""The rule on graphs that llama.cpp itself builds. After every batch, the logits and both caches are stock's."""

import numpy as np
import pytest
from gguf import GGUFReader
from host_process import CPU, Variant
from llama_script import Script
from mixer_harness import ROUNDED, refuse
from small_models import write_lora

from ggml_ssd import library
from ggml_ssd.commands.demo import TEXT
from ggml_ssd.ops.mamba2 import bounds
from ggml_ssd.precision.compare import mismatch, nmse

ALL_LAYERS = 99
LOW_THRESHOLD = {"GGML_SSD_MIN_TOKENS": "1"}
each_device = pytest.mark.parametrize("variant", [CPU.param(), Variant("auto").param()])


@pytest.fixture
def play(player_for):
    """Plays a script, and holds the results to stock's."""

    def play(host, variant, model, script, settings=None, **options):
        options.setdefault("n_gpu_layer", ALL_LAYERS * variant.on_gpu)
        playback = player_for(host).play(model, script, variant.settings | (settings or {}), **options)
        refuse(playback.first_mismatch(ROUNDED if variant.on_gpu or "usual_attention" in options else bounds.STRICT))
        return playback

    return play


def assert_all_taken(playback, variant, n_mixer=None):
    assert not playback.declined("mixer")
    assert playback.paths("mixer") == playback.paths("scan")
    assert list(playback.paths("mixer")) == [variant.path]
    assert n_mixer in (None, playback.paths("mixer")[variant.path])


def uneven_pieces():
    """Five ubatches are long enough to be taken. The pieces shorter than the convolution follow one of them."""
    script = Script()
    for n_token in (65, 2, 256 + 129, 1, 30, 127, 3, 70, 1, 1, 1):
        script.decode(n_token)
    return script


def prompt():
    return Script().decode(100).decode(70).decode(1)


def several_sequences():
    """They start together, fork, end, and come back in other company, so that they move between the cache's cells."""
    script = Script().decode(70, 70, 70).decode(0, 90, 0, 80).decode(1, 1, 1, 1).decode(75, 0, 75)
    script.copy(0, 1).copy(0, 3).decode(70, 70, 0, 70).clear(0).decode(66, 0, 140, 66)
    return script.decode(0, 70, 0, 70).decode(1, 1, 1, 1)


def test_uneven_pieces_then_decoding(play, host, variant, model, measured):
    playback = play(host, variant, model, uneven_pieces())
    assert_all_taken(playback, variant, 5 * model.n_mixer)
    if variant.on_gpu:
        measured(f"worst NMSE against stock {playback.worst_nmse():.1e}")


@each_device
def test_a_wrong_kernel_is_caught(play, host, variant, model_named, faulty_library, monkeypatch):
    monkeypatch.setenv("GGML_SSD_LIBRARY", str(faulty_library))
    with pytest.raises(pytest.fail.Exception, match="batch 1, logits NMSE"):
        play(host, variant, model_named("nemotron-h"), prompt(), {"GGML_SSD_FAULT": "kernel"})


@each_device
def test_pieces_shorter_than_the_convolution(play, host, variant, model_named):
    model = model_named("nemotron-h")
    assert_all_taken(play(host, variant, model, uneven_pieces(), LOW_THRESHOLD), variant, 8 * model.n_mixer)


@each_device
def test_several_sequences(play, host, variant, model):
    assert_all_taken(play(host, variant, model, several_sequences(), n_seq=4, n_ubatch=512), variant)


@each_device
def test_the_usual_attention(play, host, variant, model):
    assert_all_taken(play(host, variant, model, prompt(), usual_attention=1), variant, 2 * model.n_mixer)


# The host rolls back only Nemotron-H, and only a ubatch that is no longer than its snapshots are many.
@pytest.mark.parametrize("name", ["nemotron-h", "nemotron-h-moe"])
def test_rollback_of_drafts(play, host, variant, model_named, name):
    model, script = model_named(name), Script().decode(100).decode(4)
    for n_back, n_next in ((3, 66), (0, 4), (2, 3), (2, 2), (1, 4), (1, 1)):
        script.roll_back(0, n_back).decode(n_next)
    assert_all_taken(play(host, variant, model, script, LOW_THRESHOLD, n_rollback=3), variant, 7 * model.n_mixer)


def test_rollback_of_several_sequences(play, host, variant, model_named):
    script = Script().decode(70, 70, 70).decode(4, 4, 4).roll_back(0, 1).roll_back(2, 3).decode(3, 0, 3)
    script.roll_back(1, 2).roll_back(2, 2).decode(0, 80, 80).roll_back(0, 2).decode(4, 4, 4).decode(1, 1, 1)
    assert_all_taken(
        play(host, variant, model_named("nemotron-h"), script, LOW_THRESHOLD, n_seq=3, n_rollback=3), variant
    )


def test_rollback_across_chunks(play, host, variant, model_named):
    model, script = model_named("nemotron-h"), Script().decode(300)
    for n_back in (0, 69, 6, 7):
        script.roll_back(0, n_back).decode(70)
    playback = play(host, variant, model, script.roll_back(0, 1).decode(1), n_ubatch=512, n_rollback=69)
    assert_all_taken(playback, variant, 5 * model.n_mixer)


@each_device
def test_a_lora(play, host, variant, model, tmp_path):
    adapted = play(host, variant, model, prompt(), lora=write_lora(model.spec, tmp_path / "lora.gguf"))
    assert_all_taken(adapted, variant, 2 * model.n_mixer)
    plain = play(host, variant, model, prompt())
    assert nmse(adapted.ours["batch 1, logits"], plain.ours["batch 1, logits"]) > 100 * ROUNDED


@each_device
@pytest.mark.parametrize("op", ["CONCAT", "SSM_CONV", "SILU", "SSM_SCAN", "CPY", "CONT", "SWIGLU"])
def test_a_callback_cuts_the_mixer(play, host, variant, model_named, op):
    model = model_named("nemotron-h")
    playback = play(host, variant, model, prompt(), cut_after=op)
    assert (playback.paths("scan"), playback.paths("mixer")) == ({variant.path: 2 * model.n_mixer}, {})


@each_device
def test_a_callback_cuts_off_the_norm(play, host, variant, model_named):
    model = model_named("nemotron-h")
    assert_all_taken(play(host, variant, model, prompt(), cut_after="RMS_NORM"), variant, 2 * model.n_mixer)


@each_device
@pytest.mark.parametrize("op", ["SWIGLU", "RMS_NORM", "MUL_MAT"])
def test_a_callback_sees_the_operands_of_its_nodes(play, host, variant, model_named, op):
    model = model_named("nemotron-h")
    playback = play(host, variant, model, prompt(), cut_after=op)
    assert playback.paths("scan") == {variant.path: 2 * model.n_mixer}
    stock, ours = playback.seen()
    assert len(stock) >= 3 * model.n_mixer
    np.testing.assert_allclose(ours, stock, rtol=1e-2, equal_nan=False)


@each_device
def test_a_callback_at_each_projection(play, host, variant, model):
    """llama-imatrix's. What is left of the mixer between two cuts depends on the order of the host's nodes."""
    playback = play(host, variant, model, prompt(), cut_after="MUL_MAT")
    assert playback.paths("scan") == {variant.path: 2 * model.n_mixer}


@each_device
def test_llama_imatrix(host, variant, model_named, tmp_path):
    model = model_named("nemotron-h")
    flags = ("-m", model.path, "-f", TEXT, "-c", 256, "--chunks", 2, "-t", 2, "-ngl", ALL_LAYERS * variant.on_gpu)
    flags += ("-fa", "off", "-ctk", "f32", "-ctv", "f32")
    ours = host.backend_environment(tmp_path / "stats")
    sums = []
    for output, environment in ((tmp_path / "stock.gguf", host.environment()), (tmp_path / "ours.gguf", ours)):
        host.run("llama-imatrix", *flags, "-o", output, environment=environment | variant.settings)
        tensors = (tensor for tensor in GGUFReader(output).tensors if tensor.name.endswith(".in_sum2"))
        sums.append({tensor.name: tensor.data.astype(np.float64).ravel() for tensor in tensors})
    assert library.read_stats(tmp_path / "stats")["taken"]["mixer"] >= model.n_mixer
    assert "blk.0.ssm_out.weight.in_sum2" in sums[0]
    for name, values in sums[0].items():
        refuse(mismatch(name, sums[1][name], values, ROUNDED if variant.on_gpu else bounds.STRICT, ["column"]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nemotron-h", "falcon-h1"])
def test_partial_offload(play, host, model_named, name):
    """The first mixer's weights stay on the CPU. By default the host still sends some of its nodes to the GPU."""
    model, variant = model_named(name), Variant("auto")
    n_gpu_layer = len(model.spec.layers)  # the output layer counts as one
    apart = play(host, variant, model, prompt(), n_gpu_layer=n_gpu_layer, op_offload=0)
    assert apart.paths("scan") == {"cpu": 2, "fused": 2 * (model.n_mixer - 1)}
    # The CPU's mixer is cut where the next layer's nodes, which are the GPU's, lie inside it.
    assert apart.paths("mixer")["fused"] == 2 * (model.n_mixer - 1)
    for options in ({"n_gpu_layer": n_gpu_layer}, {"n_gpu_layer": 0}, {"offload_caches": 0}):
        assert sum(play(host, variant, model, prompt(), **options).paths("scan").values()) == 2 * model.n_mixer


def test_older_hosts(play, conda_host, model):
    assert_all_taken(play(conda_host, CPU, model, uneven_pieces()), CPU, 5 * model.n_mixer)
    assert_all_taken(play(conda_host, CPU, model, several_sequences(), n_seq=4, n_ubatch=512), CPU)


def test_a_split_between_backends(play, conda_host, model_named):
    """These hosts give matrix products to BLAS. Falcon-H1 has those of its attention in the middle of its mixer."""
    whole = play(conda_host, CPU, model_named("nemotron-h"), prompt(), blas=1)
    assert_all_taken(whole, CPU)
    split = play(conda_host, CPU, model_named("falcon-h1"), prompt(), blas=1)
    assert (split.paths("scan"), split.paths("mixer")) == (whole.paths("scan"), {})


def test_older_hosts_with_a_lora_or_a_cut(play, conda_host, model_named, tmp_path):
    model = model_named("nemotron-h")
    lora = write_lora(model.spec, tmp_path / "lora.gguf")
    assert_all_taken(play(conda_host, CPU, model, prompt(), lora=lora), CPU, 2 * model.n_mixer)
    cut = play(conda_host, CPU, model, prompt(), cut_after="SILU")
    assert (cut.paths("scan"), cut.paths("mixer")) == ({"cpu": 2 * model.n_mixer}, {})
